// The left side of a kernel for one row. If it is NORMALIZED, each group works that row out for itself, into local
// memory, while its first weights are on their way. With STAGES_HALVES it keeps their bits.

#define EACH_MATRIX(m) UNROLL for (int m = 0; m < MATRICES; m++)
#if MATRICES == 2
#define FINISH(totals, row, column) finish(totals[0], totals[1], 0, row, column)
#else
#define FINISH(totals, row, column) finish(totals[0], 0, row, column)
#endif

#if NORMALIZED
#define BY_WARPS (PTX >= 80 && GROUP % 32 == 0)
#define PARTIAL_SUMS (BY_WARPS ? GROUP / 32 : GROUP)

#if STAGES_HALVES
#define STAGED uint2
#define AS_STAGED(v) (uint2)(pack_halves((v).lo), pack_halves((v).hi))
#else
#define STAGED float4
#define AS_STAGED(v) (ROUNDS ? round_half_float4(v) : v)
#endif

// Each call needs its own room.
INLINE float group_sum(float4 v, local float *room) {
    int item = get_local_id(0);
#if BY_WARPS
    float sum = warp_sum(v);
    if (item % 32 == 0) room[item / 32] = sum;
#else
    room[item] = (v.x + v.y) + (v.z + v.w);
    sync_group();
    if (item < 8)
        for (int i = item + 8; i < GROUP; i += 8) room[item] += room[i];
#endif
    sync_group();
    float total = 0;
    UNROLL for (int i = 0; i < (BY_WARPS ? PARTIAL_SUMS : 8); i++) total += room[i];
    return total;
}

#define DECLARE_ROW                                              \
    local STAGED staged[DEPTH / 4] __attribute__((aligned(32))); \
    local float partial_sums[2 * PARTIAL_SUMS]
#define OWN_VECTORS ((DEPTH / 4 + GROUP - 1) / GROUP)
#define EACH_OWN(i, at) UNROLL for (int i = 0, at = get_local_id(0); i < OWN_VECTORS; i++, at += GROUP)

INLINE void stage_row(PARAMETERS, local STAGED *staged, local float *partial_sums) {
    float4 values[OWN_VECTORS], total = 0;
    EACH_OWN(i, at) values[i] = left_load(0, 0, 4 * min(at, DEPTH / 4 - 1));
#if CENTRED
    EACH_OWN(i, at) total += at < DEPTH / 4 ? values[i] : 0;
    float mean = group_sum(total, partial_sums + PARTIAL_SUMS) / DEPTH;
    EACH_OWN(i, at) values[i] -= mean;
    total = 0;
#endif
    EACH_OWN(i, at) total += at < DEPTH / 4 ? values[i] * values[i] : 0;
    float scale = rsqrt(group_sum(total, partial_sums) / DEPTH + n.epsilon);
    EACH_OWN(i, at) values[i] = gained_map(values[i] * scale, 4 * min(at, DEPTH / 4 - 1));
    EACH_OWN(i, at) if (at < DEPTH / 4) staged[at] = AS_STAGED(values[i]);
    sync_group();
}
#define STAGE_ROW stage_row(ARGUMENTS, staged, partial_sums)
#else
#define DECLARE_ROW
#define STAGE_ROW
#endif
