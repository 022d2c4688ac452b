// A warp's product with one vector of words from each work-item, which belong to four neighbouring columns. The order
// of a sum's terms is free, so the four work-items that share a row of the matrix instruction each take one whole word.

#include "blocks_halves.cl"

#define WORD_PRODUCTS (WORD_TERMS / 4)

// The instruction's left operands, for the first two columns and for the last two.
typedef struct {
    uint4 low[WORD_PRODUCTS], high[WORD_PRODUCTS];
} Weights;

INLINE uint4 two_columns(uint2 words, uint2 zeros, int pair) {
    uint a = raised_zeros(zeros.x), b = raised_zeros(zeros.y);
    return (uint4)(centred_pair(words.x, pair, a), centred_pair(words.y, pair, b), centred_pair(words.x, pair + 1, a),
                   centred_pair(words.y, pair + 1, b));
}

INLINE Weights as_halves(uint4 words, uint4 zeros) {
    Weights weights;
    UNROLL for (int i = 0; i < WORD_PRODUCTS; i++) {
        weights.low[i] = two_columns(words.lo, zeros.lo, 2 * i);
        weights.high[i] = two_columns(words.hi, zeros.hi, 2 * i);
    }
    return weights;
}

// The bits of the halves that a word is multiplied by.
#if BITS == 4
#define FACTORS(row, word) (*(global const uint4 *)(left + left_at(0, row, (word) * WORD_TERMS)))
#else
#define FACTORS(row, word) ((uint4)(*(global const uint2 *)(left + left_at(0, row, (word) * WORD_TERMS)), 0, 0))
#endif

// In work-item l: its own four columns times the factors of work-items 8 * (l % 4) to the third after in .even, and
// times those of the next four in .odd.
INLINE float8 multiply_words(Weights weights, uint4 factors) {
    float4 low = 0, high = 0;
    UNROLL for (int i = 0; i < WORD_PRODUCTS; i++) {
        low = multiply_matrices(weights.low[i], i ? factors.hi : factors.lo, low);
        high = multiply_matrices(weights.high[i], i ? factors.hi : factors.lo, high);
    }
    return (float8)(low, high);
}
