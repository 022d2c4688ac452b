#include "keys.cl"

// The keys have the updates of each place side by side and in their order, so no atomics are needed and sums repeat.
// The work-item of a place's first update applies them all. If replacing, that of its last update applies only that.
KERNEL(scatter) {
    int outer = get_global_id(0);
    if (outer >= n.items) return;
    int inner = peel(&outer, n.inner), number = peel(&outer, n.length);
    global const Key *line = KEYS + (n.shares_indices ? outer : outer * n.inner.size + inner) * n.keys_length;
    int place = rank_of(line[number]);
#ifdef COMBINE
    if (number > 0 && rank_of(line[number - 1]) == place) return;
    real total = data_load(outer, place, inner);
    for (; number < n.length.size && rank_of(line[number]) == place; number++) {
        real update = updates_load(outer, position_of(line[number]), inner);
        total = COMBINE;
    }
    output_store(total, outer, place, inner);
#else
    if (number + 1 < n.length.size && rank_of(line[number + 1]) == place) return;
    output_store(updates_load(outer, position_of(line[number]), inner), outer, place, inner);
#endif
}
