{% if plan.on_host %}
# make && ./example
CFLAGS ?= -O2
SOURCES = main.c ../model.c ../model_weights.c

example: $(SOURCES)
	$(CC) -std=c99 -Wall -Wextra $(CFLAGS) -I.. $(SOURCES) -o $@
{% else %}
# make, then for instance: qemu-system-arm -M netduinoplus2 -nographic -semihosting -kernel example.elf
CC = arm-none-eabi-gcc
CFLAGS ?= -O2
SOURCES = main.c startup.c ../model.c ../model_weights.c ../model_routines.S

example.elf: $(SOURCES) ../link.ld
	$(CC) -std=c99 -Wall -Wextra -mcpu={{ options.target }} -mthumb $(CFLAGS) -I.. $(SOURCES) \
	    -nostartfiles -T ../link.ld -Wl,--entry=reset -o $@
{% endif %}
