// One row against a panel, whose words are dealt to the group's work-items: one word of four columns at a time.
// The weights are read once, so their bandwidth sets the time, if there are few instructions for each.

#include "blocks.cl"
#include "shares.cl"

#define SHARES (GROUP / 2)

#if TENSOR_CORES
#include "blocks_warp.cl"

// Every eight work-items get the sum of their own four words once, on the diagonal of the warp's product.
#define HAS_SUMS(item) ((item) % 4 == (item) % 32 / 8)
typedef uint4 Factors;
#define LOAD_FACTORS(to, row, word) (to) = FACTORS(row, word)
#define add_word(words, zeros, factors) multiply_words(as_halves(words, convert_uint4(zeros)), factors).even
#else
#define HAS_SUMS(item) true
typedef struct {
    float4 fours[WORD_TERMS / 4];
} Factors;
#define LOAD_FACTORS(to, row, word)                                                     \
    UNROLL for (int four = 0; four < WORD_TERMS / 4; four++) {                          \
        int term = (word) * WORD_TERMS + 4 * four;                                      \
        (to).fours[four] = WHOLE_WORDS || term < n.depth ? left_load(0, row, term) : 0; \
    }

// Under the right exponent, a code's bits are the float `base + code` as they lie.
INLINE float4 add_word(uint4 words, float4 zeros, Factors factors) {
    float4 sums = 0;
    UNROLL for (int term = 0; term < WORD_TERMS; term++) {
        int place = term * BITS % 16;
        uint base = (uint)(150 - place) << 23;
        float4 raised = as_float4((words >> (uint)(term * BITS / 16 * 16) & CODE_MASK << place) | base);
        float4 weights = WHOLE_ZEROS ? raised - (as_float(base) + zeros) : raised - as_float(base) - zeros;
        sums += weights * lane_of(factors.fours[term / 4], term % 4);
    }
    return sums;
}
#endif

KERNEL(blocks_row) {
    local float4 shares[GROUP];
    int item = get_local_id(0), panel = get_group_id(0), row = peel(&panel, n.rows);
    int vector = item / 4 % 2, share = item / 8 * 4 + item % 4, column = panel * PANEL + 4 * vector;
    float4 sums = 0;
    for (int first = 0; first < n.words; first += SHARES * AT_ONCE) {
        uint4 words[AT_ONCE];
        float4 scaled_by[AT_ONCE], centres[AT_ONCE];
        Factors inputs[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {  // without a branch, so that all these loads are in flight at once
            int word = min(first + SHARES * i + share, n.words - 1);
            words[i] = WORDS(column, word), scaled_by[i] = SCALES(column, word);
#if HAS_ZEROS
            centres[i] = convert_float4(ZEROS(column, word));
#else
            centres[i] = ZEROS(column, word);
#endif
            LOAD_FACTORS(inputs[i], row, word);
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            float4 part = add_word(words[i], centres[i], inputs[i]);
            if (first + SHARES * i + share < n.words) sums += part * scaled_by[i];
        }
    }
    shares[2 * share + vector] = HAS_SUMS(item) ? sums : 0;
    add_shares(shares, GROUP, 1);
    column = panel * PANEL + 4 * item;
    if (item < 2 && column < n.columns) finish(total_of_shares(shares, GROUP, item), 0, row, column);
}
