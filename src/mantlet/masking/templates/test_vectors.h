/* Training samples, and the labels that the integer reference gives them. */
#include "model.h"

#define {{ NAME }}_TEST_COUNT {{ examples | length }}

static const {{ name }}_input_t {{ name }}_test_inputs[{{ NAME }}_TEST_COUNT][{{ NAME }}_INPUTS] = {
{% for example in examples %}
    {
{% for row in example | batch(16) %}
        {{ row | join(", ") }},
{% endfor %}
    },
{% endfor %}
};

static const int32_t {{ name }}_test_labels[{{ NAME }}_TEST_COUNT] = { {{ labels | join(", ") }} };
{% if program.flag %}
static const int32_t {{ name }}_test_flags[{{ NAME }}_TEST_COUNT] = { {{ flags | join(", ") }} };
{% endif %}
