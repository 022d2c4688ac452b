// Convolution straight from its definition, for any type and any groups.

#include "pixel.cl"

KERNEL(conv_direct) {
    if (get_global_id(0) >= n.items) return;
    Pixel at = my_pixel(n, 1);
    int first[4];  // the first input channel of each feature's group
    UNROLL for (int lane = 0; lane < 4; lane++)
        first[lane] = divide(min(at.feature + lane, n.last_feature), n.group_features) * n.channels;

    reals total = 0;
    for (int i = 0; i < n.window_y; i++) {
        for (int j = 0; j < n.window_x; j++) {
            int y = at.y * n.stride_y - n.before_y + i * n.dilation_y;
            int x = at.x * n.stride_x - n.before_x + j * n.dilation_x;
            if (!within(y, n.height) || !within(x, n.width)) continue;
#if DEPTHWISE
            total += input_load(at.image, y, x, at.feature) * weights_load(i, j, 0, at.feature);
#else
            reals tap = 0;
            for (int c = 0; c < n.channels; c++) {
#define CELL(lane) input_load(at.image, y, x, first[lane] + c)
                reals cells = (reals)(CELL(0), CELL(1), CELL(2), CELL(3));
                tap += cells * weights_load(i, j, c, at.feature);
            }
            total += tap;
#endif
        }
    }
    finish(total, at.image, at.y, at.x, at.feature);
}
