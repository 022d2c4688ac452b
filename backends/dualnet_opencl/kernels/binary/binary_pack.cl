// A work-item compares 32 features of one pixel with their bounds. Neighbours take whichever lies closer in memory:
// the next pixel, or the next 32 features. Stores are adjacent only along the features, so a group may take ABREAST
// words of its pixels, and hand them round before it stores.
#define LOAD(feature) input_load(image, y, x, WHOLE_WORDS ? feature : min(feature, n.last_load))
#if FEATURES_ADJACENT
#define LOAD_FOUR LOAD
#else
#define LOAD_FOUR(first) ((float4)(LOAD(first), LOAD(first + 1), LOAD(first + 2), LOAD(first + 3)))
#endif

KERNEL(binary_pack) {
#if ABREAST > 1
    local uint tile[PLANES][ABREAST][GROUP / ABREAST + 1];
    uint item = get_local_id(0), my_pixel = item % (GROUP / ABREAST), my_word = item / (GROUP / ABREAST);
    int first_pixel = get_group_id(0), first_word = peel(&first_pixel, n.blocks) * ABREAST;
    first_pixel *= GROUP / ABREAST;
    int image = min(first_pixel + (int)my_pixel, n.pixels - 1), word = first_word + my_word;
    int x = peel(&image, n.width), y = peel(&image, n.height);
#else
    int image = get_global_id(0);
    if (image >= n.items) return;
    int word = FEATURES_ADJACENT ? peel(&image, n.words) : 0;
    int x = peel(&image, n.width), y = peel(&image, n.height);
    if (!FEATURES_ADJACENT) word = peel(&image, n.words);
#endif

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
        uint result = (bits.x | bits.y | bits.z | bits.w) ^ inverted;
#if ABREAST > 1
        tile[plane][my_word][my_pixel] = result;
#else
        int pixel = (image * n.height.size + y) * n.width.size + x;
        output[(pixel * n.words.size + word) * PLANES + plane] = result;
#endif
    }
#if ABREAST > 1
    sync_group();
    UNROLL for (uint round = 0; round < PLANES; round++) {
        uint at = round * GROUP + item, pixel = at / (ABREAST * PLANES), place = at % (ABREAST * PLANES);
        if (first_pixel + pixel < n.pixels)
            output[((first_pixel + pixel) * n.words.size + first_word) * PLANES + place] =
                tile[place % PLANES][place / PLANES][pixel];
    }
#endif
}
