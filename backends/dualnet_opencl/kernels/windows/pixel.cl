// Where a work-item of `windows.over_pixels` works. Neighbours take neighbouring features.
typedef struct {
    int image, y, x, feature;
} Pixel;

INLINE Pixel my_pixel(Sizes n, int run) {
    Pixel at;
    at.image = get_global_id(0);
    at.feature = LANES * peel(&at.image, n.vectors);
    at.x = run * peel(&at.image, n.runs);
    at.y = peel(&at.image, n.out_height);
    return at;
}
