// Codes as halves for tensor cores. Under the exponent of 1024 a half's last bit counts 1, and under that of 64 its
// fifth does, so a code needs only to be masked. Taking off the zero point then leaves an exact whole number.

#include "ptx.cl"

#define BASES (BITS == 4 ? 0x54006400u : 0x64006400u)

// What `centred_pair` takes off.
INLINE uint raised_zeros(uint zero) { return BASES + zero * (BITS == 4 ? 0x00100001u : 0x00010001u); }

// Terms `2 * pair` and the next of a word, less their zero point.
INLINE uint centred_pair(uint word, int pair, uint zeros) {
    uint raised;
#if BITS == 4
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(raised) : "r"(word), "r"(0x1111 * pair));
    asm("lop3.b32 %0, %0, 0x00F0000F, %1, 0xEA;" : "+r"(raised) : "r"(BASES));  // (a & b) | c
#else
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(raised) : "r"(word), "r"(BASES), "r"(0x5150 + 0x0202 * pair));
#endif
    asm("sub.f16x2 %0, %0, %1;" : "+r"(raised) : "r"(zeros));
    return raised;
}
