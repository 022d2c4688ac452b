// The NVIDIA instructions that `binary_mma` and `binary_wgmma` need.

INLINE uint shift_in_sign(uint bits, int value) {
    asm("shf.l.wrap.b32 %0, %1, %0, 1;" : "+r"(bits) : "r"(value));
    return bits;
}

// Spelled out, or the compiler makes shifts and sums of it, which all queue for one pipe.
INLINE uint times_plus(uint a, uint b, uint c) {
    asm("mad.lo.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

// Each nibble of `choice` picks one of the eight bytes, or, with 8 added, fills a byte with that one's top bit.
INLINE uint permuted(uint low, uint high, uint choice) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(choice));
    return low;
}

INLINE void store_local(float value, uint to) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(as_uint(value)) : "memory");
}
INLINE float load_local(uint from) {
    uint word;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
    return as_float(word);
}

INLINE uint from_lane(uint value, int lane) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(lane));
    return value;
}

// Adds the common bits of 16 rows and 8 columns of 256 bits. With lane = 4 * quad + member, a lane has two words of
// row `quad` (upper), of row `quad + 8` (lower) and of column `quad`. It gets columns `2 * member` and the next, of
// its upper row and then its lower.
INLINE int4 count_common(int4 counts, uint2 upper, uint2 lower, uint2 column) {
    int c0 = counts.x, c1 = counts.y, c2 = counts.z, c3 = counts.w;
    asm volatile("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(c0), "+r"(c1), "+r"(c2), "+r"(c3)
                 : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(column.x), "r"(column.y));
    return (int4)(c0, c1, c2, c3);
}
