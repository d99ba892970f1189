/* The whole inference on vectors of LANES words. model.c includes this once for each variant. */
#define lanes V(lanes)
#define signed_lanes V(signed_lanes)
#define lane_numbers V(lane_numbers)
#define KERNEL INLINE TARGET
#define DRIVER KERNEL
#define STEP static TARGET

#if LANES == 1
typedef uint32_t lanes;
typedef int32_t signed_lanes;
#define REGISTER "r"
#else
typedef uint32_t lanes __attribute__((vector_size(4 * LANES)));
typedef int32_t signed_lanes __attribute__((vector_size(4 * LANES)));
#if !defined(__x86_64__)
#define REGISTER "w"
#elif LANES == 16
#define REGISTER "v"
#else
#define REGISTER "x"
#endif
#endif

static const uint32_t lane_numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

/* Optimisers turn w * x0 + w * x1 into w * (x0 + x1), and masks into branches. They cannot
 * see through this. */
KERNEL lanes V(hide)(lanes value)
{
#ifdef __GNUC__
    __asm__("" : "+" REGISTER(value));
    return value;
#else
    volatile lanes hidden = value;
    return hidden;
#endif
}

KERNEL lanes V(spread)(uint32_t word)
{
    const lanes zero = {0};
    return zero + word;
}

KERNEL lanes V(load)(const uint32_t *from)
{
    lanes value;
    memcpy(&value, from, sizeof value);
    return value;
}

KERNEL void V(store)(uint32_t *to, lanes value)
{
    memcpy(to, &value, sizeof value);
}

/* Lanes from `count` on keep what they held. */
KERNEL void V(store_first)(uint32_t *to, lanes value, int32_t count)
{
    if (count < LANES) {
        const lanes beyond = V(load)(lane_numbers) - (uint32_t)count;
        const lanes written = (lanes)((signed_lanes)beyond >> 31);
        value = V(hide)(value & written) | V(hide)(V(load)(to) & ~written);
    }
    V(store)(to, value);
}

{% if options.masked %}
{% include "_host_generator.c" %}

KERNEL void V(refresh)(lanes w[2], const lanes *mask)
{
    {{ c.refresh_body() | indent(4) }}
}

{% endif %}
KERNEL void V(load_weights)(lanes w[2], const uint32_t *tile)
{
    w[0] = V(load)(tile);
    w[1] = {{ "V(load)(tile + TILE_ROWS)" if options.masked else "V(spread)(0)" }};
}

{% if options.refreshes %}
KERNEL void V(refresh_into)(uint32_t *tile, lanes w[2], const lanes *mask)
{
    V(refresh)(w, mask);
    V(store)(tile, w[0]);
    V(store)(tile + TILE_ROWS, w[1]);
}

static TARGET void V(refresh_tiles)(uint32_t *to, const uint32_t *from, int32_t tiles)
{
    V(stream) stream = V(generator);
    lanes w[2], masks[2];
    for (int32_t n = 0; n < tiles * TILE_ROWS; n += 2 * LANES) {
        V(draw)(&stream, masks);
        for (int32_t k = 0; k < 2 && n + k * LANES < tiles * TILE_ROWS; k++) {
            const uint32_t row = (uint32_t)(n + k * LANES);
            const uint32_t at = row / TILE_ROWS * TILE_WORDS + row % TILE_ROWS;
            V(load_weights)(w, from + at);
            V(refresh_into)(to + at, w, &masks[k]);
        }
    }
    V(generator) = stream;
}

{% endif %}
{% for kernel in kernels %}
static TARGET void V({{ kernel.name }})(tensor to, tensor first, tensor second, int32_t count)
{
{% if kernel.randoms %}
    V(stream) stream = V(generator);
{% endif %}
    (void)first;
    (void)second;
    for (int32_t n = 0; n < count; n += LANES) {
        lanes out[2];
{% for operand, source in (("a", "first"), ("b", "second")) if operand ~ "[" in kernel.body %}
        const lanes {{ operand }}[2] = {V(load)({{ source }}.share0 + n), V(load)({{ source }}.share1 + n)};
{% endfor %}
{% if kernel.randoms %}
        lanes random[{{ (kernel.randoms + 1) // 2 * 2 }}];
{% for n in range(0, kernel.randoms, 2) %}
        V(draw)(&stream, random + {{ n }});
{% endfor %}
{% endif %}
        {{ kernel.body | indent(8) }}
{% for share in range(1 + kernel.secret) %}
        V(store_first)(to.share{{ share }} + n, out[{{ share }}], count - n);
{% endfor %}
    }
{% if kernel.randoms %}
    V(generator) = stream;
{% endif %}
}

{% endfor %}
typedef struct {
    lanes total[2], sums[4];
} V(accumulator);

KERNEL void V(begin)(V(accumulator) *sum, const convolution *layer, uint32_t *biases, tensor out,
                     int32_t rows)
{
    (void)layer;
    (void)out;
    (void)rows;
    V(load_weights)(sum->total, biases);
{% if options.masked %}
    lanes masks[2];
    V(draw)(&V(generator), masks);
{% if options.refreshes %}
    if (layer->single_use)
        V(refresh_into)(biases, sum->total, &masks[1]);
{% endif %}
    V(refresh)(sum->total, &masks[0]);
{% endif %}
    sum->sums[0] = sum->sums[1] = sum->sums[2] = sum->sums[3] = V(spread)(0);
}

KERNEL void V(multiply)(lanes sums[4], const convolution *layer, const lanes w[2], tensor in)
{
    lanes x[2];
    x[0] = layer->depthwise ? V(load)(in.share0) : V(spread)(*in.share0);
{% if options.masked %}
    if (layer->secret_input) {
        x[1] = layer->depthwise ? V(load)(in.share1) : V(spread)(*in.share1);
        {{ c.partial_sums_body(true, true) | indent(8) }}
        return;
    }
{% endif %}
    {{ c.partial_sums_body(options.masked, false) | indent(4) }}
}

KERNEL void V(accumulate)(V(accumulator) *sum, const convolution *layer, uint32_t *weights,
                          tensor in, int32_t count)
{
    const int32_t step = layer->depthwise ? layer->window.channels * layer->window.columns.dilation : 1;
    lanes w[2];
{% if options.refreshes %}
    if (layer->single_use) {
        V(stream) stream = V(generator);
        lanes masks[2];
        for (int32_t n = 0; n < count; n += 2) {
            V(draw)(&stream, masks);
{% for k in (0, 1) %}
{% if k %}
            if (n + 1 == count)
                break;
{% endif %}
            V(load_weights)(w, weights + (n + {{ k }}) * TILE_WORDS);
            V(refresh_into)(weights + (n + {{ k }}) * TILE_WORDS, w, &masks[{{ k }}]);
            V(multiply)(sum->sums, layer, w, after(in, (n + {{ k }}) * step));
{% endfor %}
        }
        V(generator) = stream;
        return;
    }
{% endif %}
    for (int32_t n = 0; n < count; n++) {
        V(load_weights)(w, weights + n * TILE_WORDS);
        V(multiply)(sum->sums, layer, w, after(in, n * step));
    }
}

KERNEL void V(finish)(V(accumulator) *sum, tensor out, int32_t rows)
{
    lanes *const total = sum->total;
    const lanes *const sums = sum->sums;
    {{ c.fold_body(options.masked) | indent(4) }}
{% for share in range(plan.planes) %}
    V(store_first)(out.share{{ share }}, total[{{ share }}], rows);
{% endfor %}
}

{% include "_steps.c" %}

static TARGET void V(boot)(void)
{
{% if options.masked %}
    V(start_inference)();
{% endif %}
{% if options.refreshes %}
    V(refresh_tiles)({{ name }}_weights_0, {{ name }}_stored_0, {{ plan.layout.tiles }});
{% endif %}
}

{% if plan.secret[0] %}
static TARGET void V(split)(tensor shares, const {{ name }}_input_t *input)
{
    V(stream) stream = V(generator);
    lanes masks[2];
    for (int32_t n = 0; n < {{ NAME }}_INPUTS; n++)
        shares.share0[n] = input[n];
    for (int32_t n = 0; n < {{ NAME }}_INPUTS; n += LANES) {
        V(draw)(&stream, masks);
        V(store)(shares.share0 + n, V(load)(shares.share0 + n) - masks[0]);
        V(store)(shares.share1 + n, masks[0]);
    }
    V(generator) = stream;
}

{% endif %}
static const variant V(variant) = {V(boot), {{ "V(split)" if plan.secret[0] else 0 }}, V(run)};

{% for macro in "lanes signed_lanes lane_numbers KERNEL DRIVER STEP REGISTER V LANES HAS_VAES TARGET".split() %}
#undef {{ macro }}
{% endfor %}
