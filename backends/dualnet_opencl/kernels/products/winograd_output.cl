// Turns the 36 sums of each patch and feature into 4x4 pixels.

#include "pixel.cl"

INLINE void transform(float *v, int step) {
    float near_sum = v[step] + v[2 * step], near_difference = v[step] - v[2 * step];
    float far_sum = v[3 * step] + v[4 * step], far_difference = v[3 * step] - v[4 * step];
    v[0] += near_sum + far_sum;
    v[step] = near_difference + 2 * far_difference;
    v[2 * step] = near_sum + 4 * far_sum;
    v[3 * step] = near_difference + 8 * far_difference + v[5 * step];
}

KERNEL(winograd_output) {
    if (get_global_id(0) >= n.items) return;
    Pixel at = my_pixel(n, 1);
    int patch = divide(get_global_id(0), n.vectors);
    float cells[36];
    GPU_UNROLL for (int i = 0; i < 36; i++) cells[i] = input_load(i, patch, at.feature);
    UNROLL for (int i = 0; i < 6; i++) transform(cells + i, 6);
    UNROLL for (int i = 0; i < 4; i++) transform(cells + 6 * i, 1);
    GPU_UNROLL for (int i = 0; i < 16; i++) {
        int y = 4 * at.y + i / 4, x = 4 * at.x + i % 4;
        if (y < n.height && x < n.width) finish(cells[i / 4 * 6 + i % 4], at.image, y, x, at.feature);
    }
}
