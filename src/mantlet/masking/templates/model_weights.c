/* {{ "Weights as shares. Flash holds both, so protect it against read-out." if options.masked else "Weights, UNMASKED." }} */
#include <stdint.h>

{% for bank in stored_banks %}
{% if bank | length %}
const uint32_t {{ name }}_stored_{{ loop.index0 }}[{{ bank | length }}] = {
{{ bank | table }}
};
{% endif %}
{% endfor %}
