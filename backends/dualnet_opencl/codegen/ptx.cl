// NVIDIA's asynchronous copies and tensor cores, from compute capability 8.0. A warp is 32 neighbouring work-items.

#define shared_address(pointer) ((uint)(size_t)(pointer))

// Starts to copy 16 bytes into local memory. Only the first `bytes` are read; the rest become zeros.
INLINE void copy_async(uint to, global const half *from, int bytes) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
// The same through the multiprocessor's own cache, for bytes that neighbours copy too. The size may be 4, 8 or 16.
#define copy_async_cached(to, from, size, bytes)                            \
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" :: \
                 "r"(to), "l"(from), "n"(size), "r"(bytes) : "memory")
INLINE void end_copy_batch(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }
#define await_all_copies_but(batches) asm volatile("cp.async.wait_group %0;" ::"n"(batches) : "memory")

// Starts to bring 128 bytes into the cache that all multiprocessors share.
INLINE void prefetch_line(global const void *line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Eight halves at an address in local memory.
INLINE float8 load_local_halves(uint from) {
    uint a, b, c, d;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(from) : "memory");
    return (float8)(unpack_halves(a), unpack_halves(b), unpack_halves(c), unpack_halves(d));
}
INLINE void store_local_halves(float8 v, uint to) {
    uint a = pack_halves(v.s01), b = pack_halves(v.s23), c = pack_halves(v.s45), d = pack_halves(v.s67);
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

// Four 8x8 matrices of halves. Lanes 8i to 8i+7 each give the address of one row of matrix i.
#define MATRIX_LOADER(name, instruction)                                   \
    INLINE uint4 name(uint address) {                                      \
        uint a, b, c, d;                                                   \
        asm volatile(instruction " {%0, %1, %2, %3}, [%4];"                \
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d)                  \
                     : "r"(address)                                        \
                     : "memory");                                          \
        return (uint4)(a, b, c, d);                                        \
    }
MATRIX_LOADER(load_matrices, "ldmatrix.sync.aligned.m8n8.x4.shared.b16")
MATRIX_LOADER(load_matrices_transposed, "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16")

// sums + a (16x16) times b (16x8). Lane l holds columns 2 * (l % 4) and the next, of row l / 4 in .xy and of the row
// eight below in .zw.
INLINE float4 multiply_matrices(uint4 a, uint2 b, float4 sums) {
    float x = sums.x, y = sums.y, z = sums.z, w = sums.w;
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return (float4)(x, y, z, w);
}

// The value of the lane whose number differs from this one's in these bits.
INLINE float from_lane_across(float value, int bits) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(value) : "r"(bits));
    return value;
}

// The sum of all elements of all lanes.
INLINE float warp_sum(float4 v) {
    float sum = (v.x + v.y) + (v.z + v.w);
    UNROLL for (int bits = 16; bits > 0; bits /= 2) sum += from_lane_across(sum, bits);
    return sum;
}
