/* The memory map of firmware.elf, and of the example. */
MEMORY
{
    FLASH (rx) : ORIGIN = {{ "0x%08x" % plan.device.flash_origin }}, LENGTH = {{ plan.device.flash }}
{% for size in plan.device.banks %}
    RAM{{ loop.index0 }} (rw) : ORIGIN = {{ "0x%08x" % ram_origins[loop.index0] }}, LENGTH = {{ size }}
{% endfor %}
}

SECTIONS
{
    .text : { KEEP(*(.vectors)) *(.text .text.*) *(.rodata .rodata.*) } > FLASH
{% if plan.banks | length > 1 %}
    .second_bank (NOLOAD) : { *(.bss.mantlet_second_bank) } > RAM1
{% endif %}
    .bss (NOLOAD) : ALIGN(4) { bss_start = .; *(.bss .bss.* COMMON) . = ALIGN(4); bss_end = .; } > RAM0
{% if options.device %}
    stack_top = (ORIGIN(RAM{{ plan.stack_bank }}) + LENGTH(RAM{{ plan.stack_bank }})) & ~7;
{% else %}
    stack_top = ALIGN(bss_end + 2 * {{ stack_reserve }}, 8);
{% endif %}
    .data : { *(.data .data.*) } > RAM0
    ASSERT(SIZEOF(.data) == 0, "initialised data needs start-up code that copies it")
    /DISCARD/ : { *(.ARM.exidx*) }
}
