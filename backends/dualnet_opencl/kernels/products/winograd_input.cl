// Transforms each 6x6 patch of one channel. Patches start four pixels apart.

#include "pixel.cl"

INLINE void transform(float *v, int step) {
    float a = v[0], b = v[step], c = v[2 * step], d = v[3 * step], e = v[4 * step], f = v[5 * step];
    v[0] = 4 * a - 5 * c + e;
    v[step] = (e - 4 * c) + (d - 4 * b);
    v[2 * step] = (e - 4 * c) - (d - 4 * b);
    v[3 * step] = (e - c) + 2 * (d - b);
    v[4 * step] = (e - c) - 2 * (d - b);
    v[5 * step] = 4 * b - 5 * d + f;
}

KERNEL(winograd_input) {
    if (get_global_id(0) >= n.items) return;
    Pixel at = my_pixel(n, 1);
    float cells[36];
    GPU_UNROLL for (int i = 0; i < 36; i++) {
        int y = 4 * at.y - n.before_y + i / 6, x = 4 * at.x - n.before_x + i % 6;
        cells[i] = within(y, n.height) & within(x, n.width) ? input_load(at.image, y, x, at.feature) : 0;
    }
    UNROLL for (int i = 0; i < 6; i++) transform(cells + i, 6);
    UNROLL for (int i = 0; i < 6; i++) transform(cells + 6 * i, 1);
    int patch = divide(get_global_id(0), n.vectors);
    GPU_UNROLL for (int i = 0; i < 36; i++) output_store(cells[i], i, patch, at.feature);
}
