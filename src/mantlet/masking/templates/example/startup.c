/* The least start-up code that a Cortex-M needs. It reports through semihosting, so it runs under
 * a debugger or QEMU. */
#include <stdint.h>

extern uint32_t bss_start[], bss_end[], stack_top[];
int main(void);

static void semihost(uint32_t operation, uintptr_t argument)
{
    register uint32_t r0 __asm__("r0") = operation;
    register uintptr_t r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void finish(int passed)
{
    semihost(0x04, (uintptr_t)(passed ? "PASS\n" : "FAIL\n")); /* write a string */
    semihost(0x18, passed ? 0x20026 : 0x20023);                /* exit, or a run-time error */
    for (;;) {
    }
}

static void fault(void)
{
    finish(0);
}

void reset(void)
{
    for (volatile uint32_t *word = bss_start; word < bss_end; word++)
        *word = 0;
    finish(main() == 0);
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
