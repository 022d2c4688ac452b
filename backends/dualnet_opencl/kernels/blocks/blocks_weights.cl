#include "blocks.cl"

// The weights of one column from `term`, which is a multiple of four.
INLINE float4 four_weights(PARAMETERS, int column, uint term) {
    uint word = term / WORD_TERMS;
    uint4 levels = (uint4)(WORDS(column, word) >> term % WORD_TERMS * BITS) >> (uint4)(0, 1, 2, 3) * BITS & CODE_MASK;
    return (convert_float4(levels) - (float)ZEROS(column, word)) * SCALES(column, word);
}

// So the portable product reads them as it reads floats.
#define right_load(batch, column, chunk, within) four_weights(ARGUMENTS, column, (chunk) * 4)
