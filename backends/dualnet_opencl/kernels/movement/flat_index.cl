#include "checked_index.cl"

#define AXIS(axis, size) place = place * size + checked_index(ARGUMENTS, indices_load(batch, tuple, axis), size, WRAPS);

KERNEL(flat_index) {
    int batch = get_global_id(0);
    if (batch >= n.items) return;
    int tuple = peel(&batch, n.tuples);
    long place = batch;
    EACH_AXIS
    output_store(place, batch, tuple);
}
