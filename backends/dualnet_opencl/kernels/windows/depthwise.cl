// A work-item computes RUN neighbouring pixels, which share the columns that they load.

#include "pixel.cl"

#define SPAN ((RUN - 1) * STRIDE_X + (WINDOW_X - 1) * DILATION_X + 1)

KERNEL(depthwise) {
    if (get_global_id(0) >= n.items) return;
    Pixel at = my_pixel(n, RUN);
    int top = at.y * n.stride_y - n.before_y, left = at.x * STRIDE_X - n.before_x;
    reals sums[RUN];
    UNROLL for (int r = 0; r < RUN; r++) sums[r] = 0;

    for (int rows = 0; rows < WINDOW_Y; rows += UNROLLED_ROWS) {
        UNROLL for (int i = rows; i < rows + UNROLLED_ROWS; i++) {
            int y = top + i * n.dilation_y;
            reals cells[SPAN];
            // Loading from a clamped place needs no branch, so that all the loads are in flight at once.
            UNROLL for (int c = 0; c < SPAN; c++) {
                int x = left + c;
                reals cell = input_load(at.image, clamp(y, 0, n.height - 1), clamp(x, 0, n.width - 1), at.feature);
                cells[c] = within(y, n.height) & within(x, n.width) ? cell : (reals)(0);
            }
            UNROLL for (int j = 0; j < WINDOW_X; j++) {
                reals weight = weights_load(i, j, 0, at.feature);
                UNROLL for (int r = 0; r < RUN; r++) sums[r] += cells[r * STRIDE_X + j * DILATION_X] * weight;
            }
        }
    }
    UNROLL for (int r = 0; r < RUN; r++)
        if (r == 0 || at.x + r < n.out_width) finish(sums[r], at.image, at.y, at.x + r, at.feature);
}
