// Turns the 36 sums of each patch and feature into 4x4 pixels. An uneven patch is summed directly instead.

#include "pixel.cl"

INLINE void transform(float *v, int step) {
    float near_sum = v[step] + v[2 * step], near_difference = v[step] - v[2 * step];
    float far_sum = v[3 * step] + v[4 * step], far_difference = v[3 * step] - v[4 * step];
    v[0] += near_sum + far_sum;
    v[step] = near_difference + 2 * far_difference;
    v[2 * step] = near_sum + 4 * far_sum;
    v[3 * step] = near_difference + 8 * far_difference + v[5 * step];
}

constant int tap_places[9] = {TAP_PLACES};

// The results lie where the transform would leave them.
INLINE void sum_directly(PARAMETERS, Pixel at, float *cells) {
    UNROLL for (int i = 0; i < 24; i++) cells[i] = 0;
    _Pragma("unroll 1") for (int tap = 0; tap < 9; tap++) {
        int top = 4 * at.y - n.before_y + tap / 3, left = 4 * at.x - n.before_x + tap % 3;
        float sums[16] = {0};
        _Pragma("unroll 1") for (int channel = 0; channel < n.channels; channel++) {
            float weight = filters_load(tap_places[tap], at.feature, channel / 4, channel % 4);
            GPU_UNROLL for (int i = 0; i < 16; i++) {
                int y = top + i / 4, x = left + i % 4;
                bool inside = within(y, n.height) & within(x, n.width);
                sums[i] += weight * (inside ? pixels_load(at.image, y, x, channel) : 0);
            }
        }
        UNROLL for (int i = 0; i < 16; i++) cells[i / 4 * 6 + i % 4] += sums[i];
    }
}

KERNEL(winograd_output) {
    if (get_global_id(0) >= n.items) return;
    Pixel at = my_pixel(n, 1);
    int patch = divide(get_global_id(0), n.vectors);
    int is_uneven = uneven_load(patch);
    float cells[36];
    GPU_UNROLL for (int i = 0; i < 36; i++) cells[i] = input_load(i, patch, at.feature);
    UNROLL for (int i = 0; i < 6; i++) transform(cells + i, 6);
    UNROLL for (int i = 0; i < 4; i++) transform(cells + 6 * i, 1);
    if (is_uneven) sum_directly(ARGUMENTS, at, cells);
    GPU_UNROLL for (int i = 0; i < 16; i++) {
        int y = 4 * at.y + i / 4, x = 4 * at.x + i % 4;
        if (y < n.rows && x < n.columns) finish(cells[i / 4 * 6 + i % 4], at.image, y, x, at.feature);
    }
}
