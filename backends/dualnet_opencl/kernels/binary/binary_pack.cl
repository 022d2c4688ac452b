// A work-item compares 32 features of one pixel with their bounds. Neighbours take whichever lies closer in memory:
// the next pixel, or the next 32 features.
#define LOAD(feature) input_load(image, y, x, WHOLE_WORDS ? feature : min(feature, n.last_load))
#if FEATURES_ADJACENT
#define LOAD_FOUR LOAD
#else
#define LOAD_FOUR(first) ((float4)(LOAD(first), LOAD(first + 1), LOAD(first + 2), LOAD(first + 3)))
#endif

KERNEL(binary_pack) {
    int image = get_global_id(0);
    if (image >= n.items) return;
    int word = FEATURES_ADJACENT ? peel(&image, n.words) : 0;
    int x = peel(&image, n.width), y = peel(&image, n.height);
    if (!FEATURES_ADJACENT) word = peel(&image, n.words);

    int4 keys[8];  // floats as integers of the same order: see `key_ranges`
    UNROLL for (int v = 0; v < 8; v++) {
        int feature = 32 * word + 4 * v;
        keys[v] = as_int4(LOAD_FOUR(feature));
    }
#if REFUSES_NAN
    int4 nan = 0;
    UNROLL for (int v = 0; v < 8; v++) nan |= (keys[v] & 0x7fffffff) > as_int(n.largest);
    if (any(nan)) fail();
#endif
    UNROLL for (int v = 0; v < 8; v++) keys[v] ^= keys[v] >> 31 & 0x7fffffff;

    UNROLL for (int plane = 0; plane < PLANES; plane++) {
        global const uint4 *shifts = (global const uint4 *)ranges + (2 * plane * n.words.size + word) * 8;
        global const int4 *limits = (global const int4 *)shifts + n.words.size * 8;
        uint4 bits = 0;
        UNROLL for (int v = 0; v < 8; v++)
            bits |= as_uint4(as_int4(as_uint4(keys[v]) + shifts[v]) < limits[v]) & (uint4)(1, 2, 4, 8) << 4 * v;
        uint inverted = n.outside >> plane & 1 ? ~0u >> max(32 * (word + 1) - n.features, 0) : 0;
        int pixel = (image * n.height.size + y) * n.width.size + x;
        output[(pixel * n.words.size + word) * PLANES + plane] = (bits.x | bits.y | bits.z | bits.w) ^ inverted;
    }
}
