{% set input = "AT(%d)" % plan.offsets[0] %}
{% if program.flag %}
/* Where there is no answer, nothing passes as clean. */
static void raise_flag(void)
{
    {{ name }}_flag_shares[0] = 1;
    {{ name }}_flag_shares[1] = 0;
}

int32_t {{ name }}_flagged(void)
{
    return !seeded || {{ name }}_flag_shares[0] + {{ name }}_flag_shares[1] != 0;
}

{% endif %}
void {{ name }}_init(const uint8_t seed[32])
{
{% if program.flag %}
    raise_flag();
{% endif %}
{% if options.masked %}
    for (int n = 0; n < 8; n++, seed += 4)
        {{ name }}_key[n] = seed[0] | seed[1] << 8 | (uint32_t)seed[2] << 16 | (uint32_t)seed[3] << 24;
{% else %}
    (void)seed;
{% endif %}
    boot();
    seeded = 1;
}

void {{ name }}_predict_shared(const uint32_t *share0, const uint32_t *share1, uint32_t label[2])
{
    if (!seeded) {
        label[0] = UINT32_MAX;
        label[1] = 0;
{% if program.flag %}
        raise_flag();
{% endif %}
        return;
    }
{% if not plan.secret[0] %}
    const tensor input = {{ input }};
    for (int32_t n = 0; n < {{ NAME }}_INPUTS; n++)
        input.share0[n] = share0[n] + share1[n];
{% elif plan.on_host %}
    /* Copied, since vector loads may overhang the caller's arrays. */
    const tensor input = {{ input }};
    memcpy(input.share0, share0, {{ NAME }}_INPUTS * sizeof *share0);
    memcpy(input.share1, share1, {{ NAME }}_INPUTS * sizeof *share1);
{% else %}
    const tensor input = make_tensor(writable(share0), writable(share1));
{% endif %}
    run(input, label);
    KEEP_FRAME();
}

int32_t {{ name }}_predict(const {{ name }}_input_t *input)
{
    const tensor shares = {{ input }};
    uint32_t label[2];
    if (!seeded)
        return -1;
{% if plan.secret[0] %}
    split(shares, input);
{% else %}
    for (int32_t n = 0; n < {{ NAME }}_INPUTS; n++)
        shares.share0[n] = input[n];
{% endif %}
    run(shares, label);
    return (int32_t)(label[0] + label[1]);
}
