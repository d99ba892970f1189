#define TILE_ROWS {{ plan.layout.tile.rows }}
#define TILE_WORDS {{ plan.tile_words }}

/* A public tensor has its values in share0, and nothing reads its share1. */
typedef struct {
    uint32_t *share0, *share1;
} tensor;

typedef struct {
    int32_t size, outputs, kernel, stride, dilation, pad;
} axis;

typedef struct {
    axis rows, columns;
    int32_t channels;
} grid;

typedef struct {
    grid window;
    int32_t groups, group_outputs;
    int32_t depth;           /* inputs that one tap gives one output */
    int32_t depthwise;       /* each output reads its own channel */
    int32_t joined;          /* the taps of a row form one run of inputs */
    int32_t first_tile;      /* of the weights: a tile of biases, then a tile an input */
    const uint32_t *padding; /* a public value a channel, then a zero a channel; or null */
{% if plan.on_host %}
    int32_t secret_input;
    int32_t single_use; /* each weight is used once, so it is refreshed on the way */
{% else %}
    routine *start[2], *dot[2]; /* for a whole tile, and for a last one with fewer rows */
{% endif %}
} convolution;

/* Each array only ever holds its own share, so no cell sees both shares of a value. */
{% for share in range(plan.planes) %}
static ALIGNED uint32_t arena{{ share }}[{{ plan.arena_words }}];
{% endfor %}
#define AT(offset) make_tensor(arena0 + (offset), arena{{ plan.planes - 1 }} + (offset))

static int seeded;
{% if program.flag %}
uint32_t {{ name }}_flag_shares[2];
{% endif %}

{% for bank in plan.banks if bank.count %}
{% set n = plan.banks.index(bank) %}
extern const uint32_t {{ name }}_stored_{{ n }}[];
{% if options.refreshes %}
{% if n %}
/* Place this section in the second bank of RAM, as link.ld does. */
__attribute__((section(".bss.mantlet_second_bank")))
{% endif %}
ALIGNED uint32_t {{ name }}_weights_{{ n }}[{{ bank.stored }} * TILE_WORDS];
{% endif %}
{% endfor %}

INLINE tensor make_tensor(uint32_t *share0, uint32_t *share1)
{
    tensor made;
    made.share0 = share0;
    made.share1 = share1;
    return made;
}

INLINE tensor after(tensor x, int32_t words)
{
    return make_tensor(x.share0 + words, x.share1 + words);
}

INLINE uint32_t *writable(const uint32_t *words)
{
    return (uint32_t *)(uintptr_t)words;
}

INLINE uint32_t *tile_at(int32_t tile)
{
{% for bank in plan.banks if bank.count %}
{% set array = name ~ ("_weights_" if options.refreshes else "_stored_") ~ plan.banks.index(bank) %}
{% if not loop.last %}
    if (tile < {{ bank.count }})
        return writable({{ array }}) + tile * TILE_WORDS;
{% else %}
    return writable({{ array }}) + (tile - {{ bank.first }}) * TILE_WORDS;
{% endif %}
{% endfor %}
}

INLINE int inside(const axis *along, int32_t position)
{
    return position >= 0 && position < along->size;
}

{% macro grid_of(grid) -%}
{ { {{ grid.rows | fields | join(", ") }} }, { {{ grid.columns | fields | join(", ") }} }, {{ grid.channels }} }
{%- endmacro %}
{% for step in steps %}
{% if step.kind == "Convolution" %}
{% if step.padding %}
static const uint32_t padding_{{ step.number }}[] = {
    {{ step.padding | table | indent(4) }}
};
{% endif %}
static const convolution layer_{{ step.number }} = {
    {{ grid_of(step.grid) }},
    {{ step.settings | join(", ") }}, {{ "padding_" ~ step.number if step.padding else 0 }},
    {{ step.tail }}
};
{% elif step.kind == "Pool" %}
static const grid window_{{ step.number }} = {{ grid_of(step.grid) }};
{% elif step.kind == "Gather" %}
{% for runs in step.runs %}
static const int32_t runs_{{ step.number }}_{{ loop.index0 }}[][3] = { /* to, from, length */
{% for row in runs | batch(4) %}
    {% for run in row %}{ {{ run | join(", ") }} }, {% endfor %}

{% endfor %}
};
{% endfor %}
{% endif %}
{% endfor %}
