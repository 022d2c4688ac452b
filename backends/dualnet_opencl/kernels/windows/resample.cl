#include "pixel.cl"

// Separable interpolation by tables of source positions and their weights.
KERNEL(resample) {
    if (get_global_id(0) >= n.items) return;
    Pixel at = my_pixel(n, 1);
    reals total = 0;
    for (int j = at.x * n.column_taps; j < (at.x + 1) * n.column_taps; j++) {
        reals column = 0;
        int x = clamp(columns[j], 0, n.last_column);
        for (int i = at.y * n.row_taps; i < (at.y + 1) * n.row_taps; i++)
            column += (real)row_weights[i] * input_load(at.image, clamp(rows[i], 0, n.last_row), x, at.feature);
        total += (real)column_weights[j] * column;
    }
    finish(total, at.image, at.y, at.x, at.feature);
}
