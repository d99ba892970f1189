/* The masked network of Kim, Kim, Park, Park, Kim and Hong (2023): its Algorithms 1 to 8.
 *
 * THIS CODE LEAKS. It is the speed baseline and a known leak for the tests; never ship it. It
 * follows the paper but for the slips that stop Algorithms 6 and 8 from giving a label: the
 * powers' indices, the truncation between them, the two selections, and the label's count. */
#include <stdint.h>

#ifndef INPUTS
#define INPUTS 784
#define HIDDEN 128
#define CLASSES 10
#endif
#define DEGREE 1
#define FRACTION_BITS 8

typedef struct {
    uint32_t a, b;
} pair;

/* Shared once by the caller, and never refreshed. */
struct {
    pair hidden[HIDDEN][INPUTS], hidden_bias[HIDDEN];
    pair output[CLASSES][HIDDEN], output_bias[CLASSES];
    pair threshold, coefficients[DEGREE + 1];
} paper_weights;

/* The paper says rand(). This is cheaper, in the baseline's favour. */
uint32_t paper_key[1];

static uint32_t random_word(void)
{
    uint32_t x = paper_key[0] += 0x9e3779b9;
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

static pair share(uint32_t value)
{
    const uint32_t r = random_word();
    return (pair){value + r, -r};
}

static pair negative(pair x)
{
    return (pair){-x.a, -x.b};
}

/* Algorithm 1 */
static pair add(pair x, pair y)
{
    const pair z = share(0);
    return (pair){z.a + x.a + y.a, z.b + x.b + y.b};
}

/* Algorithm 2 */
static pair dot(const pair *x, const pair *y, int count)
{
    pair z = share(0);
    for (int i = 0; i < count; i++) {
        z.a += x[i].a * y[i].a;
        z.a += x[i].b * y[i].b;
        z.b += x[i].a * y[i].b;
        z.b += x[i].b * y[i].a;
    }
    return z;
}

/* Algorithm 3. Share by share, so it is far off whenever the sum of the shares wraps. */
static pair truncated(pair x)
{
    return add(share(0), (pair){x.a >> FRACTION_BITS, -(-x.b >> FRACTION_BITS)});
}

/* Algorithm 4: whether x >= a. It XORs the bits of the two shares, which leaks. */
__attribute__((noinline)) pair paper_compare(pair x, pair a)
{
    const pair c = add(x, negative(a));
    const uint32_t masked = c.a, mask = -c.b, r = random_word() & ~1u;
    uint32_t result = r | 1;
    for (int bit = 4; bit < 31; bit++) {
        const uint32_t differ = (masked ^ mask) >> bit & 1;
        result ^= differ & (result ^ masked >> bit);
    }
    return (pair){result ^ (masked ^ mask) >> 31, -r};
}

static pair choose(pair bit, pair if_set, pair if_clear)
{
    const pair flipped = {bit.a ^ 1, bit.b};
    return add(dot(&bit, &if_set, 1), dot(&flipped, &if_clear, 1));
}

/* Algorithm 5 */
static pair fit(pair x, pair a)
{
    const pair above = paper_compare(x, a), not_below = paper_compare(x, negative(a));
    return choose(not_below, choose(above, a, x), negative(a));
}

/* Algorithm 6 */
static pair activate(pair x)
{
    pair powers[DEGREE + 1];
    powers[0] = share(1 << FRACTION_BITS);
    powers[1] = fit(x, paper_weights.threshold);
    for (int i = 2; i <= DEGREE; i++)
        powers[i] = truncated(dot(&powers[i - 1], &powers[1], 1));
    return truncated(dot(powers, paper_weights.coefficients, DEGREE + 1));
}

/* Algorithm 7, one row */
static pair linear(const pair *in, const pair *weights, pair bias, int count)
{
    return add(truncated(dot(in, weights, count)), bias);
}

/* Algorithm 8 */
static pair argmax(const pair *scores)
{
    pair best = scores[0], prediction = share(0), label = share(0);
    for (int i = 1; i < CLASSES; i++) {
        const pair stays = paper_compare(best, scores[i]);
        label.a += 1;
        best = choose(stays, best, scores[i]);
        prediction = choose(stays, prediction, label);
    }
    return prediction;
}

void paper_init(const uint8_t seed[32])
{
    paper_key[0] = seed[0] | seed[1] << 8 | (uint32_t)seed[2] << 16 | (uint32_t)seed[3] << 24;
}

/* A byte is a value in [0, 1) with eight fraction bits. */
void paper_predict_shared(const uint32_t *share0, const uint32_t *share1, uint32_t label[2])
{
    static pair input[INPUTS], hidden[HIDDEN], scores[CLASSES];
    for (int i = 0; i < INPUTS; i++)
        input[i] = (pair){share0[i], share1[i]};
    for (int i = 0; i < HIDDEN; i++)
        hidden[i] = activate(
            linear(input, paper_weights.hidden[i], paper_weights.hidden_bias[i], INPUTS));
    for (int i = 0; i < CLASSES; i++)
        scores[i] = linear(hidden, paper_weights.output[i], paper_weights.output_bias[i], HIDDEN);
    const pair result = argmax(scores);
    label[0] = result.a;
    label[1] = result.b;
}
