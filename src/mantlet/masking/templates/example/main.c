/* Runs the test vectors. The exit status is the number of mistakes. */
#include "test_vectors.h"

int main(void)
{
    /* For this self-test only. A product must take its seed from a true random source. */
    static const uint8_t seed[32] = {1};
    int mistakes = {{ name }}_predict({{ name }}_test_inputs[0]) >= 0;
    {{ name }}_init(seed);
    for (int n = 0; n < {{ NAME }}_TEST_COUNT; n++) {
        mistakes += {{ name }}_predict({{ name }}_test_inputs[n]) != {{ name }}_test_labels[n];
{% if program.flag %}
        mistakes += {{ name }}_flagged() != {{ name }}_test_flags[n];
{% endif %}
    }
    return mistakes;
}
