#include "pixel.cl"

// How many of a window's cells, which start at `first`, lie before `end`.
INLINE int cells_before(int end, int first, int dilation, int cells) {
    return end <= first ? 0 : min(cells, dilation == 1 ? end - first : (end - first - 1) / dilation + 1);
}

KERNEL(pool) {
    if (get_global_id(0) >= n.items) return;
    Pixel at = my_pixel(n, 1);
    int top = at.y * n.stride_y - n.before_y, left = at.x * n.stride_x - n.before_x;
    reals total = (reals)(MAXIMUM ? LOWEST : 0);

#ifdef WINDOW_Y
    // A small window has all its loads in flight at once, so they are made whether their cells count or not.
    UNROLL for (int i = 0; i < WINDOW_Y; i++) {
        UNROLL for (int j = 0; j < WINDOW_X; j++) {
            int y = top + i * n.dilation_y, x = left + j * n.dilation_x;
            reals cell = input_load(at.image, clamp(y, 0, n.height - 1), clamp(x, 0, n.width - 1), at.feature);
            cell = within(y, n.height) & within(x, n.width) ? cell : (reals)(LOWEST);
            total = GREATEST(total, cell);
        }
    }
#else
    int first_i = cells_before(0, top, n.dilation_y, n.window_y);
    int first_j = cells_before(0, left, n.dilation_x, n.window_x);
    int end_i = cells_before(n.height, top, n.dilation_y, n.window_y);
    int end_j = cells_before(n.width, left, n.dilation_x, n.window_x);
    for (int i = first_i; i < end_i; i++) {
        reals row = MAXIMUM ? total : (reals)(0);  // summing by rows keeps the error of a large window small
        for (int j = first_j; j < end_j; j++) {
            reals cell = input_load(at.image, top + i * n.dilation_y, left + j * n.dilation_x, at.feature);
            row = MAXIMUM ? GREATEST(row, cell) : row + cell;
        }
        total = MAXIMUM ? row : total + row;
    }
#if !MAXIMUM
    real cells = n.counts_padding ? (real)cells_before(n.end_y, top, n.dilation_y, n.window_y) *
                                        cells_before(n.end_x, left, n.dilation_x, n.window_x)
                                  : (real)(end_i - first_i) * (end_j - first_j);
    total /= max(cells, (real)1);
#endif
#endif
    finish(total, at.image, at.y, at.x, at.feature);
}
