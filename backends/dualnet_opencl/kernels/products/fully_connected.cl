// ROWS rows against packed weights, which are read once, so that their bandwidth sets the time. A group takes eight
// columns that lie side by side, and deals their chunks to SHARES running sums for each. A chunk is one load.

#include "packing.cl"
#include "shares.cl"

#define SHARES (GROUP / 8)
#define FINISHERS (CHUNK == 8 ? 8 : 2)  // for each row: shuffled columns are stored one by one

#if CHUNK == 8
typedef float8 Chunk;
INLINE float sum_of(Chunk v) { return (v.s0 + v.s1) + (v.s2 + v.s3) + ((v.s4 + v.s5) + (v.s6 + v.s7)); }
#else
typedef float4 Chunk;
INLINE float sum_of(Chunk v) { return (v.x + v.y) + (v.z + v.w); }
#endif

KERNEL(fully_connected) {
    local float4 shares[ROWS * GROUP / 4];
    int item = get_local_id(0), block = get_group_id(0), top = ROWS * peel(&block, n.row_blocks);
    int place = min(8 * block + item % 8, n.width - 1);
    float sums[ROWS];
    UNROLL for (int row = 0; row < ROWS; row++) sums[row] = 0;
    for (int first = item / 8; first < n.chunks; first += SHARES * AT_ONCE) {
        Chunk weights[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++)  // without a branch, so that all these loads are in flight at once
            weights[i] = right_load(0, place, min(first + SHARES * i, n.chunks - 1), 0);
        UNROLL for (int row = 0; row < ROWS; row++) {
            if (row > 0 && top + row >= n.rows) continue;
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                int chunk = first + SHARES * i;
                float part = sum_of(left_load(0, top + row, min(chunk, n.chunks - 1) * CHUNK) * weights[i]);
                sums[row] += chunk < n.chunks ? part : 0;
            }
        }
    }
    UNROLL for (int row = 0; row < ROWS; row++) ((local float *)shares)[row * GROUP + item] = sums[row];
    add_shares(shares, GROUP / 4, ROWS);
    int row = item / FINISHERS, own = item % FINISHERS;
    if (row >= ROWS || top + row >= n.rows) return;
#if CHUNK == 8
    int column = shuffled(8 * block + own);
    float total = lane_of(total_of_shares(shares + row * GROUP / 4, GROUP / 4, own / 4), own % 4);
#else
    int column = 8 * block + 4 * own;
    float4 total = total_of_shares(shares + row * GROUP / 4, GROUP / 4, own);
#endif
    if (column < n.columns) finish(total, 0, top + row, column);
}
