/* A stream gives two random vectors at a time. Its key keeps being replaced from its own output. */
#if HAS_VAES
/* The keystream of AEGIS-128X2 or AEGIS-128X4, under the key's first half and, as nonce, its second. */
typedef struct {
    lanes s0, s1, s2, s3, s4, s5, s6, s7;
} V(aegis);

KERNEL lanes V(aes_round)(lanes block, lanes round_key)
{
    lanes result;
    __asm__("vaesenc %2, %1, %0" : "=" REGISTER(result) : REGISTER(block), REGISTER(round_key));
    return result;
}

KERNEL void V(update)(V(aegis) *s, lanes first, lanes second)
{
    const lanes last = s->s7;
    s->s7 = V(aes_round)(s->s6, s->s7);
    s->s6 = V(aes_round)(s->s5, s->s6);
    s->s5 = V(aes_round)(s->s4, s->s5);
    s->s4 = V(aes_round)(s->s3, s->s4 ^ second);
    s->s3 = V(aes_round)(s->s2, s->s3);
    s->s2 = V(aes_round)(s->s1, s->s2);
    s->s1 = V(aes_round)(s->s0, s->s1);
    s->s0 = V(aes_round)(last, s->s0 ^ first);
}

KERNEL void V(keystream)(V(aegis) *s, lanes pair[2])
{
    pair[0] = s->s6 ^ s->s1 ^ (s->s2 & s->s3);
    pair[1] = s->s2 ^ s->s5 ^ (s->s6 & s->s7);
    V(update)(s, V(spread)(0), V(spread)(0));
}

KERNEL void V(seed)(V(aegis) *s, const uint32_t words[8])
{
    static const uint32_t fibonacci[8] = {0x02010100, 0x0d080503, 0x59372215, 0x6279e990,
                                          0x55183ddb, 0xf12fc26d, 0x42311120, 0xdd28b573};
    lanes key = V(spread)(0), nonce = key, c0 = key, c1 = key, context = key;
    for (int n = 0; n < LANES; n++) {
        key[n] = words[n % 4];
        nonce[n] = words[4 + n % 4];
        c0[n] = fibonacci[n % 4];
        c1[n] = fibonacci[4 + n % 4];
        context[n] = n % 4 ? 0 : (uint32_t)(n / 4 | (LANES / 4 - 1) << 8);
    }
    s->s0 = s->s4 = key ^ nonce;
    s->s1 = s->s3 = c1;
    s->s2 = c0;
    s->s5 = s->s7 = key ^ c0;
    s->s6 = key ^ c1;
    for (int n = 0; n < 10; n++) {
        s->s3 ^= context;
        s->s7 ^= context;
        V(update)(s, nonce, key);
    }
}

KERNEL void V(rekey)(V(aegis) *s)
{
    lanes pair[2];
    V(seed)(s, {{ name }}_key);
    V(keystream)(s, pair);
    memcpy({{ name }}_key, pair, sizeof {{ name }}_key);
}
#endif

#if HAS_VAES && LANES == 16
/* There are registers enough to run the generator inside each loop. */
typedef V(aegis) V(stream);
static V(stream) V(generator);

KERNEL void V(draw)(V(stream) *stream, lanes pair[2])
{
    V(keystream)(stream, pair);
}

static TARGET void V(start_inference)(void)
{
    V(rekey)(&V(generator));
}
#else
#define POOL_VECTORS (1024 / LANES)
#define USABLE_VECTORS ((1024 - 8) / LANES / 2 * 2)
static ALIGNED lanes V(random_pool)[POOL_VECTORS];
typedef int32_t V(stream); /* the vectors left in the pool */
static V(stream) V(generator);

#if HAS_VAES
static V(aegis) V(state);

RARE void V(refill)(void)
{
    V(aegis) state = V(state);
    for (int n = 0; n < USABLE_VECTORS; n += 2)
        V(keystream)(&state, V(random_pool) + n);
    V(state) = state;
}
#else
/* ChaCha8, a block in each lane. The last eight words of each pool are the next key. */
static TARGET void V(chacha)(lanes block[16], const lanes state[16])
{
    {{ c.chacha_body() | indent(4) }}
}

RARE void V(refill)(void)
{
    static const uint32_t constants[4] = { {{ chacha.CONSTANTS | table }} };
    lanes state[16];
    for (int n = 0; n < 16; n++)
        state[n] = V(spread)(n < 4 ? constants[n] : n < 12 ? {{ name }}_key[n - 4] : 0);
    state[12] = V(load)(lane_numbers);
    for (int n = 0; n < POOL_VECTORS; n += 16) {
        V(chacha)(V(random_pool) + n, state);
        state[12] += LANES;
    }
    memcpy({{ name }}_key, V(random_pool) + POOL_VECTORS - 8 / LANES, sizeof {{ name }}_key);
}
#endif

KERNEL void V(draw)(V(stream) *left, lanes pair[2])
{
    if (UNLIKELY(*left == 0)) {
        V(refill)();
        *left = USABLE_VECTORS;
    }
    *left -= 2;
    pair[0] = V(random_pool)[*left];
    pair[1] = V(random_pool)[*left + 1];
}

static TARGET void V(start_inference)(void)
{
#if HAS_VAES
    V(rekey)(&V(state));
#endif
    V(generator) = 0;
}
#undef POOL_VECTORS
#undef USABLE_VECTORS
#endif
