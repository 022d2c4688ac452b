// A work-item counts the differing bits of ROWS pixels and 32 features. Neighbours take neighbouring pixels, so that
// they read the same weights.
#include "binary_layer.cl"

KERNEL(binary_popcount) {
    int group = get_global_id(0);
    if (group >= n.items) return;
    int first = peel(&group, n.runs), block = peel(&group, n.blocks);
    global const uint8 *weights = (global const uint8 *)filters + (group * n.blocks.size + block) * n.filter_words * 4;

    Window windows[ROWS];
    uint8 counts[ROWS][4];
    UNROLL for (int r = 0; r < ROWS; r++) {
        windows[r] = window_of(n, first + r * n.runs.size);
        UNROLL for (int v = 0; v < 4; v++) counts[r][v] = 0;
    }
    for (int i = 0; i < n.window_y; i++) {
        for (int j = 0; j < n.window_x; j++) {
            uint from[ROWS], mask[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++) {
                int y = windows[r].top + i * n.dilation_y, x = windows[r].left + j * n.dilation_x;
                mask[r] = within(y, n.height) & within(x, n.width) ? ~0u : 0u;
                from[r] = (word_at(n, windows[r].image, y, x) & mask[r]) + group * n.tap_words;
            }
            for (int k = 0; k < n.tap_words; k++, weights += 4) {
                UNROLL for (int r = 0; r < ROWS; r++) {
                    uint word = input[from[r] + k] & mask[r];
                    UNROLL for (int v = 0; v < 4; v++) counts[r][v] += popcount(weights[v] ^ word);
                }
            }
        }
    }

    UNROLL for (int r = 0; r < ROWS; r++) {
        int pixel = first + r * n.runs.size;
        if (pixel >= n.pixels) break;
        global const int8 *bias = (global const int8 *)(biases + windows[r].biases_at) + block * 4;
        bias += group * max(PLANES, 1) * n.blocks.size * 4;
#if PLANES
        UNROLL for (int plane = 0; plane < PLANES; plane++, bias += n.blocks.size * 4) {
            uint8 bits = 0;
            UNROLL for (int v = 0; v < 4; v++)
                bits |= as_uint8(bias[v] >= 2 * as_int8(counts[r][v])) & (uint8)(1, 2, 4, 8, 16, 32, 64, 128) << 8 * v;
            uint4 four = bits.lo | bits.hi;
            int word = (group * n.blocks.size + block) * PLANES + plane;
            output[pixel * n.out_words + word] = four.x | four.y | four.z | four.w;
        }
#else
        UNROLL for (int v = 0; v < 4; v++) {
            int8 sums = bias[v] - 2 * as_int8(counts[r][v]);
            finish_four(ARGUMENTS, sums.lo, pixel, group, block * 32 + v * 8);
            finish_four(ARGUMENTS, sums.hi, pixel, group, block * 32 + v * 8 + 4);
        }
#endif
    }
}
