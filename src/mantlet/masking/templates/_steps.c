/* Branches and addresses below depend on the architecture alone. */

DRIVER void V(convolve)(const convolution *layer, tensor out, tensor in)
{
    const axis *const rows = &layer->window.rows, *const columns = &layer->window.columns;
    const int32_t channels = layer->window.channels, depth = layer->depth;
    const int32_t panel_tiles = 1 + rows->kernel * columns->kernel * depth;
    const int32_t group_tiles = (layer->group_outputs + TILE_ROWS - 1) / TILE_ROWS * panel_tiles;
{% if plan.on_host and options.refreshes %}
    if (!layer->single_use)
        V(refresh_tiles)(tile_at(layer->first_tile), tile_at(layer->first_tile),
                         layer->groups * group_tiles);
{% endif %}
    for (int32_t oy = 0; oy < rows->outputs; oy++)
    for (int32_t ox = 0; ox < columns->outputs; ox++) {
        const int32_t top = oy * rows->stride - rows->pad;
        const int32_t left = ox * columns->stride - columns->pad;
        int32_t run_end = columns->kernel;
        while (run_end > 0 && left + (run_end - 1) * columns->dilation >= columns->size)
            run_end--;
        for (int32_t group = 0; group < layer->groups; group++)
        for (int32_t row = 0; row < layer->group_outputs; row += LANES) {
            const int32_t left_over = layer->group_outputs - row;
            const int32_t count = left_over < LANES ? left_over : LANES;
            const int32_t channel = layer->depthwise ? row : group * depth;
            const int32_t panel = group * group_tiles + row / TILE_ROWS * panel_tiles;
            uint32_t *const biases = tile_at(layer->first_tile + panel) + row % TILE_ROWS;
            V(accumulator) sum;
            V(begin)(&sum, layer, biases, out, count);
            for (int32_t ky = 0; ky < rows->kernel; ky++)
            for (int32_t kx = 0, taps; kx < columns->kernel; kx += taps) {
                const int32_t y = top + ky * rows->dilation, x = left + kx * columns->dilation;
                const int32_t tap = ky * columns->kernel + kx;
                tensor from;
                taps = 1;
                if (inside(rows, y) && inside(columns, x)) {
                    from = after(in, (y * columns->size + x) * channels + channel);
                    if (layer->joined)
                        taps = run_end - kx;
                } else if (layer->padding) {
                    uint32_t *const padding = writable(layer->padding) + channel;
                    from = make_tensor(padding, padding + channels);
                } else {
                    continue;
                }
                V(accumulate)(&sum, layer, biases + (1 + tap * depth) * TILE_WORDS, from,
                              taps * depth);
            }
{% if plan.on_host %}
            V(finish)(&sum, out, count);
{% endif %}
            out = after(out, count);
        }
    }
}

{% if steps | selectattr("kind", "eq", "Pool") | list %}
DRIVER void V(pool)(const grid *window, kernel *copy, kernel *combine, tensor out, tensor in)
{
    const axis *const rows = &window->rows, *const columns = &window->columns;
    for (int32_t oy = 0; oy < rows->outputs; oy++)
    for (int32_t ox = 0; ox < columns->outputs; ox++) {
        int started = 0;
        for (int32_t ky = 0; ky < rows->kernel; ky++)
        for (int32_t kx = 0; kx < columns->kernel; kx++) {
            const int32_t y = oy * rows->stride - rows->pad + ky;
            const int32_t x = ox * columns->stride - columns->pad + kx;
            if (inside(rows, y) && inside(columns, x)) {
                const tensor from = after(in, (y * columns->size + x) * window->channels);
                if (started)
                    combine(out, out, from, window->channels);
                else
                    copy(out, from, from, window->channels);
                started = 1;
            }
        }
        out = after(out, window->channels);
    }
}

{% endif %}
{% if steps | selectattr("kind", "eq", "Gather") | list %}
DRIVER void V(gather)(const int32_t (*runs)[3], int32_t count, kernel *copy, tensor out, tensor in)
{
    for (int32_t n = 0; n < count; n++) {
        const tensor from = after(in, runs[n][1]);
        copy(after(out, runs[n][0]), from, from, runs[n][2]);
    }
}

{% endif %}
{% for step in steps %}
/* {{ step.layer | comment }} */
STEP void V({{ name }}_step_{{ step.number }})(tensor input, tensor label)
{
    (void)input;
    (void)label;
{% if step.kind == "Convolution" %}
    V(convolve)(&layer_{{ step.number }}, {{ step.out }}, {{ step.sources[0] }});
{% elif step.kind == "Pool" %}
    V(pool)(&window_{{ step.number }}, V({{ step.kernels[0] }}), V({{ step.kernels[1] }}), {{ step.out }}, {{ step.sources[0] }});
{% elif step.kind == "Gather" %}
{% for runs in step.runs %}
    V(gather)(runs_{{ step.number }}_{{ loop.index0 }}, {{ runs | length }}, V({{ step.kernels[loop.index0] }}), {{ step.out }}, {{ step.sources[loop.index0] }});
{% endfor %}
{% else %}
    V({{ step.kernels[0] }})({{ step.out }}, {{ step.sources[0] }}, {{ step.sources[-1] }}, {{ step.size }});
{% endif %}
    KEEP_FRAME();
}

{% endfor %}
static TARGET void V(run)(tensor input, uint32_t label[2])
{
    const tensor result = {{ "AT(%d)" % plan.offsets[-1] if plan.on_host else "make_tensor(label, label + 1)" }};
{% if options.masked %}
    V(start_inference)();
{% else %}
    label[1] = 0;
{% endif %}
{% for step in steps %}
    V({{ name }}_step_{{ step.number }})(input, result);
{% if plan.on_host and step.number == program.flag %}
{% for share in range(1 + plan.secret[program.flag]) %}
    {{ name }}_flag_shares[{{ share }}] = arena{{ share }}[{{ plan.offsets[program.flag] }}];
{% endfor %}
{% endif %}
{% endfor %}
{% if plan.on_host %}
{% for share in range(plan.planes) %}
    label[{{ share }}] = *result.share{{ share }};
{% endfor %}
{% endif %}
}
