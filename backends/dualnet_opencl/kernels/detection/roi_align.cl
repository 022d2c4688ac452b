#include "pixel.cl"

// One side of a region. `samples` is those of one bin, or -1 if the region cannot be used.
typedef struct {
    float first, step;
    int samples;
} Side;

// The two cells beside a sample, and their weights.
typedef struct {
    int low, high;
    real low_weight, high_weight;
} Taps;

INLINE Side side_of(Sizes n, float first, float last, int bins) {
#pragma OPENCL FP_CONTRACT OFF  // the number of samples follows from these roundings
    first = first * n.scale - 0.5f * HALF_PIXEL;
    float length = (last * n.scale - 0.5f * HALF_PIXEL) - first;
    float step = (HALF_PIXEL ? length : greatest_float(length, 1)) / bins, wanted = n.samples ? n.samples : step;
    Side side = {first, step, isfinite(step) && wanted * bins <= MAX_SAMPLES ? (int)fmax(ceil(wanted), 0) : -1};
    return side;
}

INLINE Taps taps_of(Side side, int bin, int sample, int size) {
    real at = side.first + (bin + (sample + (real)0.5f) / side.samples) * side.step, inside = at >= -1 && at <= size;
    at = fmin(fmax(at, 0), size - 1);
    int low = min((int)at, size - 1);
    Taps taps = {low, min(low + 1, size - 1), (1 - (at - low)) * inside, (at - low) * inside};
    return taps;
}

// One bin of one region. `at.image` counts regions, and `at.y` and `at.x` count bins.
KERNEL(roi_align) {
    if (get_global_id(0) >= n.items) return;
    Pixel at = my_pixel(n, 1);
    int image = clamp((long)images_load(at.image), 0L, (long)n.batch - 1);
    Side down = side_of(n, regions_load(at.image, 1), regions_load(at.image, 3), n.out_height.size);
    Side across = side_of(n, regions_load(at.image, 0), regions_load(at.image, 2), n.runs.size);
    if (down.samples < 0 || across.samples < 0) fail();
    bool is_empty = down.samples <= 0 || across.samples <= 0;
    reals pooled = AVERAGES || is_empty ? 0 : -INFINITY;
    for (int i = 0; i < down.samples; i++) {
        Taps y = taps_of(down, at.y, i, n.height);
        for (int j = 0; j < across.samples; j++) {
            Taps x = taps_of(across, at.x, j, n.width);
            reals a = input_load(image, y.low, x.low, at.feature) * (y.low_weight * x.low_weight);
            reals b = input_load(image, y.low, x.high, at.feature) * (y.low_weight * x.high_weight);
            reals c = input_load(image, y.high, x.low, at.feature) * (y.high_weight * x.low_weight);
            reals d = input_load(image, y.high, x.high, at.feature) * (y.high_weight * x.high_weight);
#if AVERAGES
            pooled += (a + b) + (c + d);
#else
            a = GREATEST(a, b), c = GREATEST(c, d), a = GREATEST(a, c), pooled = GREATEST(pooled, a);
#endif
        }
    }
    if (AVERAGES && !is_empty) pooled /= (real)down.samples * across.samples;
    finish(pooled, at.image, at.y, at.x, at.feature);
}
