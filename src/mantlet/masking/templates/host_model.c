/* Picks the widest variant of model_kernels.h that the CPU runs. All give the same answers.
 *
 * Define {{ NAME }}_WIDEST to set a limit: 0 for plain C99, 1 for 128-bit vectors (SSE2 or NEON),
 * 2 for AVX2, 3 for AVX2 with VAES, 4 for AVX-512 with VAES. */
#include "model.h"

#ifdef __GNUC__
#define memcpy __builtin_memcpy
#else
#include <string.h>
#endif

#ifndef {{ NAME }}_WIDEST
#define {{ NAME }}_WIDEST 4
#endif

#if defined(__GNUC__) && defined(__x86_64__) && defined(__SSE2__)
#define WIDEST {{ NAME }}_WIDEST
#elif defined(__GNUC__) && defined(__ARM_NEON) && {{ NAME }}_WIDEST > 0
#define WIDEST 1
#else
#define WIDEST 0
#endif

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline, unused))
#define ALIGNED __attribute__((aligned(64)))
#define RARE static __attribute__((noinline)) TARGET
#define UNLIKELY(condition) __builtin_expect(condition, 0)
#else
#define INLINE static inline
#define ALIGNED
#define RARE static
#define UNLIKELY(condition) (condition)
#endif
#define KEEP_FRAME() (void)0

{% include "_declarations.c" %}

typedef void kernel(tensor out, tensor a, tensor b, int32_t count);

{% if options.masked %}
static uint32_t {{ name }}_key[8];

{% endif %}
typedef struct {
    void (*boot)(void);
    void (*split)(tensor shares, const {{ name }}_input_t *input);
    void (*run)(tensor input, uint32_t label[2]);
} variant;

{% for level, suffix, lanes, features in variants %}
#if WIDEST {{ "== 0" if level == 0 else ">= %d" % level }}
#define V(name) name##_{{ suffix }}
#define LANES {{ lanes }}
#define HAS_VAES {{ ("vaes" in features) | int }}
#define TARGET{{ ' __attribute__((target("%s")))' % features if features }}
#include "model_kernels.h"
#endif

{% endfor %}
#if WIDEST >= 2
static void cpuid(uint32_t leaf, uint32_t words[4])
{
    __asm__ volatile("cpuid" : "=a"(words[0]), "=b"(words[1]), "=c"(words[2]), "=d"(words[3])
                     : "a"(leaf), "c"(0));
}

/* A feature counts only if the system also saves its registers. */
static int widest_on_this_cpu(void)
{
    uint32_t basic[4], features[4], more[4], saved, unused;
    cpuid(0, basic);
    cpuid(1, features);
    if (basic[0] < 7 || !(features[2] >> 27 & features[2] >> 28 & 1)) /* OSXSAVE, AVX */
        return 1;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
    cpuid(7, more);
    if ((saved & 0x06) != 0x06 || !(more[1] >> 5 & 1)) /* AVX2 */
        return 1;
    if (!(features[2] >> 25 & more[2] >> 9 & 1)) /* AES, VAES */
        return 2;
    return (saved & 0xe0) == 0xe0 && (more[1] >> 16 & 1) ? 4 : 3; /* AVX-512F */
}
#endif

static const variant *chosen;

static void boot(void)
{
#if WIDEST == 0
    chosen = &variant_{{ variants[0][1] }};
#else
    chosen = &variant_{{ variants[1][1] }};
#endif
{% for level, suffix, _, _ in variants[2:] %}
#if WIDEST >= {{ level }}
    if (widest_on_this_cpu() >= {{ level }})
        chosen = &variant_{{ suffix }};
#endif
{% endfor %}
    chosen->boot();
}

#define split chosen->split
#define run chosen->run

{% include "_entry_points.c" %}
