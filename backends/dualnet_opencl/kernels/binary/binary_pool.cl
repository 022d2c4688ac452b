#define LANES 1
#include "pixel.cl"

KERNEL(binary_pool) {
    if (get_global_id(0) >= n.items) return;
    Pixel at = my_pixel(n, 1);
    uint bits = 0;
    for (int i = 0, y = at.y * n.stride_y - n.before_y; i < n.window_y && y < n.height; i++, y += n.dilation_y)
        for (int j = 0, x = at.x * n.stride_x - n.before_x; j < n.window_x && x < n.width; j++, x += n.dilation_x)
            if (y >= 0 && x >= 0) bits |= input_load(at.image, y, x, at.feature);
    output[get_global_id(0)] = bits;
}
