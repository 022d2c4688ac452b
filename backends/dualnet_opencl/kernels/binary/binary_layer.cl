// What the binary convolutions share. `layer.describe_layer` sets the sizes.

// An output pixel's window: the input position of its first tap, and where its row of `biases` starts.
typedef struct {
    int image, top, left, biases_at;
} Window;

INLINE Window window_of(Sizes n, int pixel) {
    Window at;
    at.image = min(pixel, n.pixels - 1);
    int x = peel(&at.image, n.out_width), y = peel(&at.image, n.out_height);
    at.top = y * n.stride_y - n.before_y;
    at.left = x * n.stride_x - n.before_x;
    int row_kind = min(y, n.first_y) + max(y - n.last_y, 0), column_kind = min(x, n.first_x) + max(x - n.last_x, 0);
    at.biases_at = BORDERED ? (row_kind * n.column_kinds + column_kind) * n.kind_stride : 0;
    return at;
}

// In unsigned arithmetic, since a far corner of the padding may wrap around.
INLINE uint word_at(Sizes n, int image, int y, int x) {
    return (((uint)image * n.height + y) * n.width + x) * n.pixel_words;
}

#ifdef WINDOW_Y
// Bit i is set if row i of the window is outside the image, and bit 16 + j if its column j is. Loads may run past the
// window, so the rows and columns beyond it count as outside.
INLINE uint taps_outside(Sizes n, Window at) {
    uint outside = 0xffff >> WINDOW_Y << WINDOW_Y | ~0u << (16 + WINDOW_X);
    UNROLL for (int i = 0; i < WINDOW_Y; i++) outside |= !within(at.top + i * n.dilation_y, n.height) << i;
    UNROLL for (int j = 0; j < WINDOW_X; j++) outside |= !within(at.left + j * n.dilation_x, n.width) << (16 + j);
    return outside;
}
#endif

#if !PLANES
// The sums of four adjacent features, as far as the group has those.
INLINE void finish_four(PARAMETERS, int4 sums, int pixel, int group, int feature) {
    float4 values = convert_float4(sums);
#if FEATURES_ADJACENT
    if (WHOLE_PANELS || feature < n.features) finish(values, pixel, group, feature);
#else
    UNROLL for (int i = 0; i < 4; i++)
        if (WHOLE_PANELS || feature + i < n.features) finish(lane_of(values, i), pixel, group, feature + i);
#endif
}
#endif
