// Adds up a group's shares of eight sums, which lie in local memory as `count` vectors: two for each share.

#define PARTIAL_TOTALS(count) min(count, 16)

// All work-items call it, once they have stored their shares of so many rows.
INLINE void add_shares(local float4 *shares, int count, int rows) {
    int item = get_local_id(0) % PARTIAL_TOTALS(count), row = get_local_id(0) / PARTIAL_TOTALS(count);
    sync_group();
    if (row < rows) {
        shares += row * count;
        float4 total = 0;
        GPU_UNROLL for (int i = 0; i < count; i += PARTIAL_TOTALS(count)) total += shares[item + i];
        shares[item] = total;
    }
    sync_group();
}

// Then this gives the first four sums, or the last four.
INLINE float4 total_of_shares(local const float4 *shares, int count, int vector) {
    float4 total = 0;
    GPU_UNROLL for (int i = 0; i < PARTIAL_TOTALS(count); i += 2) total += shares[vector + i];
    return total;
}
