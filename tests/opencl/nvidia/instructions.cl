// The PTX instructions that our kernels use, in portable OpenCL C. `stand_in.py` says how they are called.
// Where a card would fault or give stale bytes, these give set bits, which are NaN as halves.

#define ACTED static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
#define INSTRUCTION(name) ACTED void name(Machine *machine, ulong *o, int count)
#define REAL(operand) as_float((uint)o[operand])
#define LANE ((int)get_local_id(0) % 32)
#define MOST_COPIES 128

typedef struct {
    local uchar *to;
    uchar bytes[16];
    int size, batch;
} Copy;

typedef struct {
    local uint8 *posts;   // what each work-item shows to its warp, twice over
    local uchar *memory;  // what lies at the 32-bit address `origin`
    uint origin, turn;
    int batches, started, ended;
    Copy *copies;
} Machine;

#define START_MACHINE                                                                                   \
    local uint8 machine_posts[2 * GROUP];                                                               \
    Copy machine_copies[MOST_COPIES];                                                                   \
    Machine machine_state = {machine_posts, (local uchar *)machine_posts, (uint)(size_t)machine_posts}; \
    Machine *machine = &machine_state;                                                                  \
    machine->copies = machine_copies;

// Its address is small, as descriptors need, and no better aligned than was asked for.
#define DECLARE_MEMORY(name, bytes, alignment) \
    local uint4 name##_memory[bytes / 16];     \
    const uint name = alignment;               \
    machine->memory = (local uchar *)name##_memory, machine->origin = name;

ACTED local uint4 *chunk_at(const Machine *machine, uint address) {
    return (local uint4 *)(machine->memory + (int)((address & ~15) - machine->origin));
}

// Shows a value to the warp, and gives those of all its lanes.
ACTED local const uint8 *post(Machine *machine, uint8 value) {
    machine->turn ^= GROUP;
    machine->posts[machine->turn + get_local_id(0)] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    return machine->posts + machine->turn + get_local_id(0) / 32 * 32;
}

// Scalars

ACTED float2 two_halves(uint word) { return vload_half2(0, (const half *)&word); }
APART uint as_halves_word(float2 values) {
    uint word;
    vstore_half2_rte(values, 0, (half *)&word);
    return word;
}
ACTED float flushed(float value) { return fabs(value) < FLT_MIN ? copysign(0.0f, value) : value; }

INSTRUCTION(mov_u32) { o[0] = o[1]; }
INSTRUCTION(mov_b32) { o[0] = o[2] & 0xFFFF, o[1] = o[2] >> 16; }
INSTRUCTION(cvt_f32_f16) { o[0] = as_uint(two_halves(o[1]).x); }
INSTRUCTION(cvt_rn_f16x2_f32) { o[0] = as_halves_word((float2)(REAL(2), REAL(1))); }
INSTRUCTION(sub_f16x2) { o[0] = as_halves_word(two_halves(o[1]) - two_halves(o[2])); }
INSTRUCTION(max_NaN_f32) { o[0] = as_uint(isunordered(REAL(1), REAL(2)) ? NAN : fmax(REAL(1), REAL(2))); }
INSTRUCTION(min_NaN_f32) { o[0] = as_uint(isunordered(REAL(1), REAL(2)) ? NAN : fmin(REAL(1), REAL(2))); }
INSTRUCTION(ex2_approx_ftz_f32) { o[0] = as_uint(flushed(exp2(REAL(1)))); }
INSTRUCTION(rcp_approx_ftz_f32) { o[0] = as_uint(flushed(1 / flushed(REAL(1)))); }
INSTRUCTION(mul_rn_f32) { o[0] = as_uint(REAL(1) * REAL(2)); }
INSTRUCTION(mul_rn_f64) { o[0] = as_ulong(as_double(o[1]) * as_double(o[2])); }
INSTRUCTION(and_b32) { o[0] = o[1] & o[2]; }
INSTRUCTION(setp_eq_u32) { o[0] = o[1] == o[2]; }
INSTRUCTION(setp_ne_u32) { o[0] = o[1] != o[2]; }
INSTRUCTION(mad_lo_u32) { o[0] = (uint)(o[1] * o[2] + o[3]); }
INSTRUCTION(mad_wide_u32) { o[0] = o[1] * o[2] + o[3]; }
INSTRUCTION(shf_l_wrap_b32) { o[0] = (o[2] << 32 | o[1]) << (o[3] & 31) >> 32; }
INSTRUCTION(prmt_b32) {
    o[0] = 0;
    for (int i = 0; i < 4; i++) {
        uint choice = o[3] >> 4 * i, byte = (o[2] << 32 | o[1]) >> 8 * (choice & 7) & 255;
        o[0] |= (choice & 8 ? byte / 128 * 255 : byte) << 8 * i;
    }
}
INSTRUCTION(lop3_b32) {
    uint a = o[1], b = o[2], c = o[3];
    o[0] = 0;
    for (int i = 0; i < 8; i++) o[0] |= o[4] >> i & 1 ? (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) : 0;
}

ACTED void load_words(ulong *o, int words) {
    for (int i = 0; i < words; i++) o[i] = o[words] % (4 * words) ? ~0u : ((global const uint *)o[words])[i];
}
INSTRUCTION(ld_global_u32) { load_words(o, 1); }
INSTRUCTION(ld_global_v2_u32) { load_words(o, 2); }
INSTRUCTION(ld_global_v4_u32) { load_words(o, 4); }

// Shuffles over a whole warp

INSTRUCTION(shfl_sync_bfly_b32) { o[0] = post(machine, (uint)o[1])[(LANE ^ o[2]) & 31].s0; }
INSTRUCTION(shfl_sync_idx_b32) { o[0] = post(machine, (uint)o[1])[o[2] & 31].s0; }

// A copy spoils its destination at once, and arrives only when it is waited for.

APART void start_copy(Machine *machine, uint to, ulong from, uint size, uint present) {
    Copy *copy = machine->copies + machine->started++ % MOST_COPIES;
    local uchar *place = (local uchar *)chunk_at(machine, to) + to % 16;
    bool faults = to % size || (present && from % size) || present > size;
    copy->to = place, copy->size = size, copy->batch = machine->batches;
    for (uint i = 0; i < size; i++) {
        copy->bytes[i] = faults ? 255 : i < present ? ((global const uchar *)from)[i] : 0;
        place[i] = 255;
    }
}
APART void end_copies(Machine *machine, int batches) {
    for (; machine->ended < machine->started; machine->ended++) {
        const Copy *copy = machine->copies + machine->ended % MOST_COPIES;
        if (copy->batch >= batches) return;
        for (uint i = 0; i < copy->size; i++) copy->to[i] = copy->bytes[i];
    }
}
INSTRUCTION(cp_async_cg_shared_global_L2_128B) { start_copy(machine, o[0], o[1], o[2], o[3]); }
INSTRUCTION(cp_async_ca_shared_global_L2_128B) { start_copy(machine, o[0], o[1], o[2], o[3]); }
INSTRUCTION(prefetch_global_L2) {}
INSTRUCTION(cp_async_commit_group) { machine->batches++; }
INSTRUCTION(cp_async_wait_group) { end_copies(machine, machine->batches - (int)o[0]); }

INSTRUCTION(ld_shared_b32) { o[0] = o[1] % 4 ? ~0u : ((local uint *)chunk_at(machine, o[1]))[o[1] / 4 % 4]; }
INSTRUCTION(st_shared_b32) { ((local uint *)chunk_at(machine, o[0]))[o[0] / 4 % 4] = o[0] % 4 ? ~0u : o[1]; }
INSTRUCTION(ld_shared_v4_b32) {
    uint4 words = o[4] % 16 ? ~0u : *chunk_at(machine, o[4]);
    o[0] = words.x, o[1] = words.y, o[2] = words.z, o[3] = words.w;
}
INSTRUCTION(st_shared_v4_b32) { *chunk_at(machine, o[0]) = o[0] % 16 ? ~0u : (uint4)(o[1], o[2], o[3], o[4]); }

// Matrices in a warp's registers

APART void pick_elements(const Machine *machine, ulong *o, local const uint8 *warp, int lane, bool transposed) {
    for (int matrix = 0; matrix < 4; matrix++) {
        o[matrix] = 0;
        for (int i = 0; i < 2; i++) {
            int across = lane % 4 * 2 + i, row = transposed ? across : lane / 4, column = transposed ? lane / 4 : across;
            uint address = warp[8 * matrix + row].s0;
            o[matrix] |= (address % 16 ? 0xFFFFul : ((local const ushort *)chunk_at(machine, address))[column]) << 16 * i;
        }
    }
}
INSTRUCTION(ldmatrix_sync_aligned_m8n8_x4_shared_b16) {
    pick_elements(machine, o, post(machine, (uint)o[4]), LANE, false);
}
INSTRUCTION(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16) {
    pick_elements(machine, o, post(machine, (uint)o[4]), LANE, true);
}

typedef enum { OF_HALVES, OF_SIGNED_BYTES, OF_UNSIGNED_BYTES, OF_BITS } Terms;

// Whatever its terms are, a word of the left matrix meets one word of the right.
ACTED uint add_terms(uint total, uint a, uint b, Terms terms) {
    if (terms == OF_BITS) return total + popcount(a & b);
    if (terms == OF_HALVES) return as_uint(as_float(total) + dot(two_halves(a), two_halves(b)));
    int4 products = terms == OF_SIGNED_BYTES ? convert_int4(as_char4(a)) : convert_int4(as_uchar4(a));
    products *= convert_int4(as_char4(b));
    return total + products.x + products.y + products.z + products.w;
}

APART void multiply_fragments(ulong *o, local const uint8 *warp, int lane, Terms terms) {
    for (int i = 0; i < 4; i++) {
        o[i] = o[10 + i];
        for (int member = 0; member < 4; member++) {
            uint8 row = warp[lane / 4 * 4 + member], column = warp[4 * (lane % 4 * 2 + i % 2) + member];
            o[i] = add_terms(o[i], i < 2 ? row.s0 : row.s1, column.s4, terms);
            o[i] = add_terms(o[i], i < 2 ? row.s2 : row.s3, column.s5, terms);
        }
    }
}
#define MMA(form, terms)                                                                              \
    INSTRUCTION(mma_sync_aligned_##form) {                                                            \
        multiply_fragments(o, post(machine, (uint8)(o[4], o[5], o[6], o[7], o[8], o[9], 0, 0)), LANE, terms); \
    }
MMA(m16n8k16_row_col_f32_f16_f16_f32, OF_HALVES)
MMA(m16n8k32_row_col_s32_s8_s8_s32, OF_SIGNED_BYTES)
MMA(m16n8k32_row_col_s32_u8_s8_s32, OF_UNSIGNED_BYTES)
MMA(m16n8k256_row_col_s32_b1_b1_s32_and_popc, OF_BITS)

// Matrices in local memory, with k adjacent

ACTED uint described_word(const Machine *machine, ulong descriptor, int row, int word) {
    uint start = (descriptor & 0x3FFF) * 16, leading = (descriptor >> 16 & 0x3FFF) * 16;
    uint stride = (descriptor >> 32 & 0x3FFF) * 16, swizzle = descriptor >> 62, width = swizzle ? 256 >> swizzle : 16;
    uint address = start + row / 8 * stride + row % 8 * width + word / 4 * (swizzle ? 16 : leading);
    return ((local const uint *)chunk_at(machine, address ^ (address >> 3 & (width - 16))))[word % 4];
}

// The operands are the sums, two descriptors, and whether the sums count.
APART void multiply_described(const Machine *machine, ulong *o, int sums, int item, Terms terms) {
    for (int i = 0; i < sums; i++) {
        int row = item / 32 % 4 * 16 + item % 32 / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + item % 4 * 2 + i % 2;
        if (!o[sums + 2]) o[i] = 0;
        for (int word = 0; word < 8; word++)
            o[i] = add_terms(o[i], described_word(machine, o[sums], row, word),
                             described_word(machine, o[sums + 1], column, word), terms);
    }
}
#define WGMMA(form, options, terms)                                                \
    INSTRUCTION(wgmma_mma_async_sync_aligned_m64##form) {                          \
        multiply_described(machine, o, count - 2 - options, get_local_id(0), terms); \
    }
WGMMA(k16_f32_f16_f16, 5, OF_HALVES)
WGMMA(k32_s32_s8_s8, 1, OF_SIGNED_BYTES)
WGMMA(k32_s32_u8_s8, 1, OF_UNSIGNED_BYTES)

// Here the left matrix is four registers, which lie in each warp as for `mma`.
APART void multiply_held(const Machine *machine, ulong *o, int sums, local const uint8 *warp, int lane, Terms terms) {
    for (int i = 0; i < sums; i++) {
        if (!o[sums + 5]) o[i] = 0;
        for (int word = 0; word < 8; word++)
            o[i] = add_terms(o[i], ((local const uint *)(warp + lane / 4 * 4 + word % 4))[word / 4 * 2 + i / 2 % 2],
                             described_word(machine, o[sums + 4], i / 4 * 8 + lane % 4 * 2 + i % 2, word), terms);
    }
}
INSTRUCTION(wgmma_mma_async_sync_aligned_m64k256_s32_b1_b1_and_popc) {
    const ulong *a = o + count - 6;
    multiply_held(machine, o, count - 6, post(machine, (uint8)(a[0], a[1], a[2], a[3], 0, 0, 0, 0)), LANE, OF_BITS);
}
INSTRUCTION(fence_proxy_async_shared_cta) {}
INSTRUCTION(wgmma_fence_sync_aligned) {}
INSTRUCTION(wgmma_commit_group_sync_aligned) {}
INSTRUCTION(wgmma_wait_group_sync_aligned) {}
