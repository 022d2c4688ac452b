// One row against packed weights, which are read once, so that their bandwidth sets the time. A group takes eight
// columns that lie side by side, and deals their chunks to SHARES running sums for each. A chunk is one load.

#include "packing.cl"
#include "shares.cl"

#define SHARES (GROUP / 8)

#if CHUNK == 8
typedef float8 Chunk;
INLINE float sum_of(Chunk v) { return (v.s0 + v.s1) + (v.s2 + v.s3) + ((v.s4 + v.s5) + (v.s6 + v.s7)); }
#else
typedef float4 Chunk;
INLINE float sum_of(Chunk v) { return (v.x + v.y) + (v.z + v.w); }
#endif

KERNEL(fully_connected) {
    local float4 shares[GROUP / 4];
    int item = get_local_id(0), block = get_group_id(0), row = peel(&block, n.rows);
    int place = min(8 * block + item % 8, n.width - 1);
    float sum = 0;
    for (int first = item / 8; first < n.chunks; first += SHARES * AT_ONCE) {
        Chunk products[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {  // without a branch, so that all these loads are in flight at once
            int chunk = min(first + SHARES * i, n.chunks - 1);
            products[i] = left_load(0, row, chunk * CHUNK) * right_load(0, place, chunk, 0);
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) sum += first + SHARES * i < n.chunks ? sum_of(products[i]) : 0;
    }
    ((local float *)shares)[item] = sum;
    add_shares(shares, GROUP / 4);
#if CHUNK == 8
    int column = shuffled(8 * block + item);
    if (item < 8 && column < n.columns)
        finish(lane_of(total_of_shares(shares, GROUP / 4, item / 4), item % 4), 0, row, column);
#else
    int column = 8 * block + 4 * item;
    if (item < 2 && column < n.columns) finish(total_of_shares(shares, GROUP / 4, item), 0, row, column);
#endif
}
