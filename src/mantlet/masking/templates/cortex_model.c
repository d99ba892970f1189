/* Walks the layers. Only model_routines.S touches shares, so no compiler flag can expose them. */
#include "model.h"

#define V(name) name
#define INLINE static inline __attribute__((always_inline, unused))
#define DRIVER static __attribute__((noinline))
/* Each step keeps its own frame, so that a leak can be traced to its layer. */
#define STEP static __attribute__((noinline))
#define KEEP_FRAME() __asm__ volatile("")
#define ALIGNED
#define TARGET
#define LANES TILE_ROWS

/* A routine takes its pointers in one array, and may change them. */
enum { {{ slots | join(", ") }}, SLOTS };
typedef void routine(const uint32_t **pointers);
routine {{ routines | map("prefixed") | join(",\n        ") }};

{% include "_declarations.c" %}

{% if options.masked %}
/* The generator: ChaCha8. Each key gives {{ chacha.BLOCKS_A_KEY }} blocks, whose last words are the next key. */
#define POOL_WORDS {{ 16 * chacha.BLOCKS_A_KEY }}
#define USABLE_WORDS (POOL_WORDS - 8)

typedef struct {
    uint32_t *end, *out;
    uint32_t constants[4];
} generator_head;

extern generator_head {{ name }}_generator; /* followed by the key and the counter */
extern uint32_t {{ name }}_key[8], {{ name }}_counter;
uint32_t {{ name }}_pool[POOL_WORDS];
static int32_t words_left;

void {{ name }}_prepare_key(generator_head *generator);
void {{ name }}_keystream(generator_head *generator);

DRIVER void {{ name }}_refill(void)
{
    {{ name }}_generator.out = {{ name }}_pool;
    {{ name }}_counter = 0;
    {{ name }}_prepare_key(&{{ name }}_generator);
    {{ name }}_keystream(&{{ name }}_generator);
    for (int n = 0; n < 8; n++)
        {{ name }}_key[n] = {{ name }}_pool[USABLE_WORDS + n];
}

/* Words that are handed out once; at most USABLE_WORDS at a time. */
INLINE const uint32_t *random_words(int32_t count)
{
    if (words_left < count) {
        {{ name }}_refill();
        words_left = USABLE_WORDS;
    }
    words_left -= count;
    return {{ name }}_pool + words_left;
}

{% if options.refreshes %}
STEP void {{ name }}_refresh_bank(uint32_t *to, const uint32_t *from, int32_t weights)
{
    const uint32_t *pointers[SLOTS];
    while (weights > 0) {
        const int32_t count = weights < USABLE_WORDS ? weights : USABLE_WORDS;
        pointers[RANDOM] = random_words(count);
        pointers[B0] = from;
        pointers[OUT0] = to;
        from += 2 * count;
        to += 2 * count;
        pointers[END] = to;
        {{ name }}_refresh(pointers);
        weights -= count;
    }
}

{% endif %}
{% macro refresh_from(array) %}
{% for bank in plan.banks if bank.count and options.refreshes %}
{% set n = plan.banks.index(bank) %}
    {{ name }}_refresh_bank({{ name }}_weights_{{ n }}, {{ name }}_{{ array }}_{{ n }}, {{ bank.stored }} * TILE_ROWS);
{% endfor %}
{% endmacro %}
static void boot(void)
{
{% for constant in chacha.CONSTANTS %}
    {{ name }}_generator.constants[{{ loop.index0 }}] = {{ "0x%08x" % constant }};
{% endfor %}
    {{ name }}_generator.end = {{ name }}_pool + POOL_WORDS;
    words_left = 0;
{{ refresh_from("stored") }}}

static void start_inference(void)
{
    words_left = 0; /* every inference then takes the same path */
{{ refresh_from("weights") }}}

{% if plan.secret[0] %}
static void split(tensor shares, const {{ name }}_input_t *input)
{
    for (int32_t n = 0; n < {{ NAME }}_INPUTS; n++) {
        shares.share1[n] = *random_words(1);
        shares.share0[n] = input[n] - shares.share1[n];
    }
}

{% endif %}
{% else %}
static void boot(void)
{
}

{% endif %}
typedef void kernel(tensor out, tensor a, tensor b, int32_t count);

/* Each element takes `randoms` words, so one call takes at most `most` elements. */
DRIVER void map(routine *gadget, int32_t randoms, int32_t most, tensor out, tensor a, tensor b,
                int32_t count)
{
    const uint32_t *pointers[SLOTS];
    for (int32_t done = 0; done < count; done += most) {
        const int32_t some = count - done < most ? count - done : most;
{% if options.masked %}
        pointers[RANDOM] = random_words(some * randoms);
{% else %}
        (void)randoms;
{% endif %}
        pointers[OUT0] = out.share0 + done;
        pointers[OUT1] = out.share1 + done;
        pointers[A0] = a.share0 + done;
        pointers[A1] = a.share1 + done;
        pointers[B0] = b.share0 + done;
        pointers[B1] = b.share1 + done;
        pointers[END] = out.share0 + done + some;
        gadget(pointers);
    }
}

{% for kernel in kernels %}
static void {{ kernel.name }}(tensor out, tensor a, tensor b, int32_t count)
{
    map({{ kernel.name | prefixed }}, {{ kernel.randoms }}, {{ "USABLE_WORDS / %d" % kernel.randoms if kernel.randoms else "count" }}, out, a, b, count);
}

{% endfor %}
/* The totals stay in the output's first shares. */
typedef struct {
    const uint32_t *pointers[SLOTS];
    routine *dot;
} accumulator;

INLINE void begin(accumulator *sum, const convolution *layer, const uint32_t *biases, tensor out,
                  int32_t rows)
{
{% if options.masked %}
    sum->pointers[RANDOM] = random_words(rows);
{% endif %}
    sum->pointers[OUT0] = out.share0;
    sum->pointers[OUT1] = out.share1;
    sum->pointers[B0] = biases;
    sum->dot = layer->dot[rows < TILE_ROWS];
    layer->start[rows < TILE_ROWS](sum->pointers);
}

INLINE void accumulate(accumulator *sum, const convolution *layer, const uint32_t *weights,
                       tensor in, int32_t count)
{
    (void)layer;
    sum->pointers[A0] = in.share0;
    sum->pointers[A1] = in.share1;
    sum->pointers[B0] = weights;
    sum->pointers[END] = weights + count * TILE_WORDS;
    sum->dot(sum->pointers);
}

{% include "_steps.c" %}

{% include "_entry_points.c" %}
