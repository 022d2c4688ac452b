// What the binary convolutions share. `binary._describe_layer` sets the sizes.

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
