// Adds up the partial sums of a product that was split along k, in a fixed order.

#include "sums.cl"

KERNEL(add_parts) {
    int batch = get_global_id(0);
    if (batch >= n.items) return;
    int column = 4 * peel(&batch, n.vectors), row = peel(&batch, n.rows);
    sum4 total = 0;
#pragma unroll 4
    for (int part = 0; part < n.parts; part++) total += sums_load(part, batch, row, column);
    finish(total, batch, row, column);
}
