#include "checked_index.cl"

// output[outer, pick, inner] = data[outer, indices[outer, pick, inner], inner]
KERNEL(gather_elements) {
    int outer = get_global_id(0);
    if (outer >= n.items) return;
    int inner = peel(&outer, n.inner), pick = peel(&outer, n.picks);
    int index = checked_index(ARGUMENTS, indices_load(outer, pick, inner), n.choices, true);
    output_store(data_load(outer, index, inner), outer, pick, inner);
}
