#include "keys.cl"

// The elements that the first keys of each line stand for.
KERNEL(top_k) {
    int outer = get_global_id(0);
    if (outer >= n.items) return;
    int place = peel(&outer, n.wanted), position = position_of(KEYS[outer * n.keys_length + place]);
    int inner = peel(&outer, n.inner);
    values_store(input_load(outer, position, inner), outer, place, inner);
    indices_store(position, outer, place, inner);
}
