// `multiply_matrices` for bytes. Where that takes a half, this takes two bytes, and all else lies alike.
INLINE int4 multiply_bytes(uint4 a, uint2 b, int4 sums) {
    int x = sums.x, y = sums.y, z = sums.z, w = sums.w;
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." CODES ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                 "{%0, %1, %2, %3};"
                 : "+r"(x), "+r"(y), "+r"(z), "+r"(w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return (int4)(x, y, z, w);
}
#define MULTIPLY multiply_bytes
