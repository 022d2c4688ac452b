// One row against packed weights, which are read once, so that their bandwidth sets the time.
// A group takes 4 * VECTORS columns, and deals the inputs, four at a time, to SHARES running sums for each.

#include "packing.cl"

#define WIDTH (4 * VECTORS)
#define SHARES (GROUP / WIDTH)
#define AT_ONCE (GPU ? 8 : 1)

KERNEL(fully_connected) {
    local float4 shares[SHARES * VECTORS];
    int item = get_local_id(0), block = get_group_id(0), row = peel(&block, n.rows);
    int column = min(block * WIDTH + item % WIDTH, n.columns - 1);
    float sum = 0;
    for (uint first = item / WIDTH * 4; first < n.depth; first += 4 * SHARES * AT_ONCE) {
        float4 products[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {  // without a branch, so that all these loads are in flight at once
            uint k = min(first + 4 * SHARES * i, (n.depth - 1) & ~3u);
            products[i] = left_load(0, row, k) * right_load(0, shuffled(column), k / CHUNK, k % CHUNK);
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            float4 four = first + 4 * SHARES * i < n.depth ? products[i] : 0;
            sum += (four.x + four.y) + (four.z + four.w);
        }
    }
    ((local float *)shares)[item] = sum;
    for (int left_over = SHARES / 2; left_over > 0; left_over /= 2) {
        sync_group();
        if (item < left_over * VECTORS) shares[item] += shares[item + left_over * VECTORS];
    }
    sync_group();
    column = block * WIDTH + 4 * item;
    if (item < VECTORS && column < n.columns) finish(shares[item], 0, row, column);
}
