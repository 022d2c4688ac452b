#include "pixel.cl"

// One bin of one region. `at.image` counts regions, and `at.y` and `at.x` count bins.
KERNEL(pool_bins) {
    if (get_global_id(0) >= n.items) return;
    Pixel at = my_pixel(n, 1);
    int image = clamp(images_load(at.image), 0, n.batch - 1);
    int top = clamp(rows_load(at.image, at.y, 0), 0, n.height);
    int bottom = clamp(rows_load(at.image, at.y, 1), top, n.height);
    int left = clamp(columns_load(at.image, at.x, 0), 0, n.width);
    int right = clamp(columns_load(at.image, at.x, 1), left, n.width);
    int cells = (bottom - top) * (right - left);
#if POSITION_SENSITIVE
    int feature = (at.feature * n.out_height.size + at.y) * n.runs.size + at.x;
    reals pooled = 0, recent = 0;  // summing in blocks keeps the error of a large bin small
    for (int y = top, count = 0; y < bottom; y++)
        for (int x = left; x < right; x++) {
            recent += input_load(image, y, x, feature);
            if (++count % 64 == 0) pooled += recent, recent = 0;
        }
    pooled = (pooled + recent) / max(cells, 1);
#else
    reals pooled = cells ? -INFINITY : 0;
    for (int y = top; y < bottom; y++)
        for (int x = left; x < right; x++) {
            reals cell = input_load(image, y, x, at.feature);
            pooled = GREATEST(pooled, cell);
        }
#endif
    finish(pooled, at.image, at.y, at.x, at.feature);
}
