// A warp takes 16 * TILES pixels and 64 features through NVIDIA's 1-bit tensor cores.
//
// They are several times faster at AND than at XOR, so a sum is 4 * common bits - 2 * the window's set bits + a bias,
// and a column of ones counts the window's bits. Packed images are so small that fragments come straight from the
// cache, with no local memory and no barrier. A window is read in pieces of PIECE adjacent words, which the four
// members of a quad take in turn; the weights are packed in whatever order that gives.
#include "binary_layer.cl"
#include "binary_warp.cl"

#define ROWS (2 * TILES)
#define DEPTH (PIECE == 4 ? 2 : 1)  // products that one round of loads feeds

// Masking also puts the words into the registers that a product needs. After a conditional load, NVIDIA's assembler
// moves them there again for every product.
INLINE void load_round(PARAMETERS, uint2 words[ROWS][DEPTH], const uint *corner, const uint *outside, uint round) {
    UNROLL for (uint part = 0; part < (PIECE == 1 ? 2 : 1); part++) {
        uint word = (4 * round + (uint)get_local_id(0) % 4) * 2 * DEPTH + part, tap = word / TAP_WORDS;
        uint i = min(tap / WINDOW_X, 15u), j = tap % WINDOW_X;
        uint offset = (i * n.dilation_y * n.width + j * n.dilation_x) * TAP_WORDS + word % TAP_WORDS;
        UNROLL for (int r = 0; r < ROWS; r++) {
            uint mask = outside[r] & (1u << i | 1u << (16 + j)) ? 0 : ~0u;
            global const uint *from = input + ((corner[r] + offset) & mask);
#if PIECE == 4
            uint4 four = *(global const uint4 *)from & mask;
            words[r][0] = four.lo, words[r][1] = four.hi;
#elif PIECE == 2
            words[r][0] = *(global const uint2 *)from & mask;
#else
            words[r][0] = (uint2)(part ? words[r][0].x : *from & mask, *from & mask);
#endif
        }
    }
}

KERNEL(binary_mma) {
    int lane = get_local_id(0) % 32, quad = lane / 4, member = lane % 4;
    int block = get_group_id(0), panel = peel(&block, n.panels);
    int first = (block * (GROUP / 32) + get_local_id(0) / 32) * 8 * ROWS;

    // Each lane locates one pixel, and hands that to the quad which needs it.
    Window at = window_of(n, first + lane);
    uint corner[ROWS], outside[ROWS], biases_at[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        corner[r] = from_lane(word_at(n, at.image, at.top, at.left), 8 * r + quad);
        outside[r] = from_lane(taps_outside(n, at), 8 * r + quad);
        biases_at[r] = BORDERED ? from_lane(at.biases_at, 8 * r + quad) : 0;
    }

    int4 common[TILES][8], set[TILES];
    UNROLL for (int t = 0; t < TILES; t++) {
        set[t] = 0;
        UNROLL for (int c = 0; c < 8; c++) common[t][c] = 0;
    }
    global const uint4 *weights = (global const uint4 *)filters + panel * (ROUNDS * DEPTH * 128) + lane;
    uint2 next[ROWS][DEPTH];
    load_round(ARGUMENTS, next, corner, outside, 0);
    _Pragma("unroll 9") for (int round = 0; round < ROUNDS; round++) {
        uint2 words[ROWS][DEPTH];
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int d = 0; d < DEPTH; d++) words[r][d] = next[r][d];
        if (round + 1 < ROUNDS) load_round(ARGUMENTS, next, corner, outside, round + 1);
        UNROLL for (int d = 0; d < DEPTH; d++, weights += 128) {
            UNROLL for (int t = 0; t < TILES; t++)
                set[t] = count_common(set[t], words[2 * t][d], words[2 * t + 1][d], (uint2)(~0u));
            UNROLL for (int c = 0; c < 8; c += 2) {
                uint4 columns = weights[16 * c];
                UNROLL for (int t = 0; t < TILES; t++) {
                    uint2 upper = words[2 * t][d], lower = words[2 * t + 1][d];
                    common[t][c] = count_common(common[t][c], upper, lower, columns.lo);
                    common[t][c + 1] = count_common(common[t][c + 1], upper, lower, columns.hi);
                }
            }
        }
    }

// Four adjacent features of row r, but for their biases.
#define PAIR(r, c) ((r) % 2 ? common[(r) / 2][c].hi : common[(r) / 2][c].lo)
#define SET(r) ((r) % 2 ? set[(r) / 2].z : set[(r) / 2].x)
#define SUMS(r, v) (4 * (int4)(PAIR(r, 2 * (v)), PAIR(r, 2 * (v) + 1)) - 2 * SET(r))

#if PLANES
    // The columns are so ordered that a lane has 16 adjacent features, and stores its own half of a word.
    int feature = 64 * panel + 16 * member;
    UNROLL for (int plane = 0; plane < PLANES; plane++) {
        int word = feature / 32 * PLANES + plane;
        global const int *plane_biases = biases + plane * 64 * n.panels.size + feature;
        int4 bias[4];
        UNROLL for (int r = 0; r < ROWS; r++) {
            uint clear = 0;
            UNROLL for (int v = 3; v >= 0; v--) {
                if (BORDERED || r == 0) bias[v] = ((global const int4 *)(plane_biases + biases_at[r]))[v];
                int4 margin = SUMS(r, v) + bias[v];
                clear = shift_in_sign(shift_in_sign(clear, margin.w), margin.z);
                clear = shift_in_sign(shift_in_sign(clear, margin.y), margin.x);
            }
            int pixel = first + 8 * r + quad;
            if (pixel < n.pixels && word < n.out_words)
                ((global ushort *)(output + (pixel * n.out_words + word)))[member % 2] = ~clear;
        }
    }
#else
    // Here a quad has 16 adjacent features at a time, so that its stores are adjacent.
    int feature = 64 * panel + 4 * member;
    int4 bias[4];
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < 4; v++)
            if (BORDERED || r == 0) bias[v] = ((global const int4 *)(biases + biases_at[r] + feature))[4 * v];
        int pixel = first + 8 * r + quad;
        if (pixel >= n.pixels) break;
        UNROLL for (int v = 0; v < 4; v++) finish_four(ARGUMENTS, SUMS(r, v) + bias[v], pixel, 0, feature + 16 * v);
    }
#endif
}
