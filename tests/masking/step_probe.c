/* Single-steps inferences on x86-64 Linux, and looks in every register for a word that follows the
 * secrets whatever the masks are. Prints the count of such words, and of differing paths. */
#define _GNU_SOURCE
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "model.h"

enum { MOST_STEPS = 400000, WORDS = 32 + 32 * 16, MASKINGS = 3 };

extern uint32_t model_weights_0[];

static uint32_t (*first)[WORDS], (*second)[WORDS];
static uint8_t (*varies)[WORDS];
static uint64_t *path;
static unsigned offsets[8];
static long step, paths_differ;
static volatile int run;

static void read_registers(const ucontext_t *context, uint32_t *words)
{
    static const struct { int feature, first, bytes, at; } parts[] = {
        {1, 0, 16, 0}, {2, 0, 16, 16}, {6, 0, 32, 32}, {7, 16, 64, 0}};
    const char *saved = (const char *)context->uc_mcontext.fpregs;
    const uint64_t present = *(const uint64_t *)(saved + 512);
    memset(words, 0, WORDS * sizeof *words);
    memcpy(words, context->uc_mcontext.gregs, 32 * sizeof *words);
    for (int p = 0; p < 4; p++)
        for (int n = 0; n < 16 && present >> parts[p].feature & 1; n++)
            memcpy((char *)(words + 32 + 16 * (parts[p].first + n)) + parts[p].at,
                   saved + offsets[parts[p].feature] + n * parts[p].bytes, parts[p].bytes);
}

static void on_step(int signal, siginfo_t *info, void *raw)
{
    const ucontext_t *context = raw;
    uint32_t now[WORDS];
    (void)signal, (void)info;
    if (step == MOST_STEPS)
        abort();
    uint32_t *const expected = (run < MASKINGS ? first : second)[step];
    if (run == 0)
        path[step] = context->uc_mcontext.gregs[REG_RIP];
    paths_differ += path[step] != (uint64_t)context->uc_mcontext.gregs[REG_RIP];
    read_registers(context, run % MASKINGS ? now : expected);
    for (int n = 0; n < WORDS && run % MASKINGS; n++)
        varies[step][n] |= now[n] != expected[n];
    step++;
}

/* How many words are the same under each masking, yet differ between the two sets of secrets.
 * Small and sign-like words do that by chance; the secrets fill their words, so a true one is large. */
static long count_unmasked(long steps)
{
    long found = 0;
    for (long s = 0; s < steps; s++)
        for (int n = 0; n < WORDS; n++) {
            const uint32_t a = first[s][n], b = second[s][n];
            found += !varies[s][n] && __builtin_popcount(a ^ b) > 4 && __builtin_popcount(a) > 4 &&
                     __builtin_popcount(~a) > 4;
        }
    return found;
}

int main(void)
{
    static uint32_t share0[MODEL_INPUTS], share1[MODEL_INPUTS], label[2];
    static uint32_t inputs[2 * MASKINGS][2][MODEL_INPUTS], weight_changes[2][TILES * 32];
    static uint8_t seed[32];
    struct sigaction action = {.sa_sigaction = on_step, .sa_flags = SA_SIGINFO};
    unsigned unused;
    first = calloc(MOST_STEPS, sizeof *first), second = calloc(MOST_STEPS, sizeof *second);
    varies = calloc(MOST_STEPS, sizeof *varies), path = calloc(MOST_STEPS, sizeof *path);
    offsets[1] = 160;
    for (int feature = 2; feature < 8; feature++)
        __cpuid_count(13, feature, unused, offsets[feature], unused, unused);
    sigaction(SIGTRAP, &action, NULL);
    /* All shared ahead of time, or the secrets would linger in this function's registers. */
    for (run = 0; run < 2 * MASKINGS; run++)
        for (int n = 0; n < MODEL_INPUTS; n++) {
            const uint32_t secret = (run < MASKINGS ? 0x1357acdfu : 0x6b20e491u) * (n + 1);
            inputs[run][1][n] = (uint32_t)rand() << 16 ^ rand();
            inputs[run][0][n] = secret - inputs[run][1][n];
        }
    for (int n = 0; n < TILES * 32; n++)
        weight_changes[0][n] = rand(), weight_changes[1][n] = rand();
    for (run = 0; run < 2 * MASKINGS; run++) {
        for (int n = 0; n < 32; n++)
            seed[n] = rand();
        memcpy(share0, inputs[run][0], sizeof share0);
        memcpy(share1, inputs[run][1], sizeof share1);
        model_init(seed);
        for (int n = 0; n < TILES * 32; n++) /* other weights, by way of their first shares */
            model_weights_0[n] += n % 32 < 16 ? weight_changes[run / MASKINGS][n] : 0;
        step = 0;
        __asm__ volatile("pushfq; orq $0x100, (%%rsp); popfq" ::: "memory", "cc");
        model_predict_shared(share0, share1, label);
        __asm__ volatile("pushfq; andq $~0x100, (%%rsp); popfq" ::: "memory", "cc");
    }
    printf("%ld %ld %ld\n", count_unmasked(step), paths_differ, step);
    return 0;
}
