/* Everything that touches a share. The order of instructions is part of the protection: those
 * that write or load a public word keep two shares from meeting on a bus or in a register. */
    .syntax unified
    .thumb
{% for routine, assembly in assemblies.items() %}

    .section .text.{{ name }}_{{ routine }}, "ax", %progbits
    .global {{ name }}_{{ routine }}
    .type {{ name }}_{{ routine }}, %function
    .balign 4
    .thumb_func
{{ name }}_{{ routine }}:
{% for line in assembly.lines %}
{{ "" if line.endswith(":") else "    " }}{{ line }}
{% endfor %}
    .size {{ name }}_{{ routine }}, . - {{ name }}_{{ routine }}
{% endfor %}
{% if options.masked %}

/* One block, which the generator's routines address from its start. */
    .section .bss.{{ name }}_generator, "aw", %nobits
    .balign 4
{% for symbol, words in generator_fields %}
    .global {{ name }}_{{ symbol }}
    .type {{ name }}_{{ symbol }}, %object
    .size {{ name }}_{{ symbol }}, {{ 4 * words }}
{{ name }}_{{ symbol }}:
    .space {{ 4 * words }}
{% endfor %}
{% endif %}
