// Rows on their way into attention: queries and new keys are turned, and the past and the new rows fill the cache.

// Defines NAME_feature(batch, head, row, column), which is 0 past the end. Where nothing lies there, the loads of
// several features need not wait for each other's branches.
#define PLAIN_FEATURES(name, size)                                                         \
    INLINE float name##_feature(PARAMETERS, int batch, int head, int row, int column) {    \
        return WHOLE_VECTORS || column < size ? name##_load(batch, head, row, column) : 0; \
    }
#define TURNED_FEATURES(name)                                                                         \
    INLINE float name##_feature(PARAMETERS, int batch, int head, int row, int column) {               \
        float own = WHOLE_VECTORS || column < n.depth ? name##_load(batch, head, row, column) : 0;    \
        if (!ALL_TURN && column >= 2 * n.pairs) return own;                                           \
        int member = NEIGHBOURS ? column & 1 : column >= n.pairs, apart = NEIGHBOURS ? 1 : n.pairs;   \
        int pair = NEIGHBOURS ? column >> 1 : column - member * n.pairs;                              \
        float other = name##_load(batch, head, row, member ? column - apart : column + apart);        \
        return own * cosines_load(batch, member, row, pair) +                                         \
               (member ? other : -other) * sines_load(batch, member, row, pair);                      \
    }

#if TURNED
TURNED_FEATURES(queries)
TURNED_FEATURES(new_keys)
#else
PLAIN_FEATURES(queries, n.depth)
#endif

#if CACHED
#if !TURNED
PLAIN_FEATURES(new_keys, n.depth)
#endif
PLAIN_FEATURES(new_values, n.width)

#if STORED
#define PAST(name, row, column) name##s_load(batch, group, row, column)
#define IN_PLACE(name) ((size_t)name##s == (size_t)all_##name##s)
#else
#define PAST(name, row, column) 0
#define IN_PLACE(name) true
#endif

#define FILL_SIDE(name, padded, lanes)                                                                    \
    for (int i = get_local_id(0) + (IN_PLACE(name) ? max(place - start, 0) : 0) * (padded / lanes);       \
         i < rows * (padded / lanes); i += GROUP) {                                                       \
        int row = start + i / (padded / lanes), column = i % (padded / lanes) * lanes;                    \
        float##lanes features = 0;                                                                        \
        if (row < place) {                                                                                \
            features = PAST(name, row, column);                                                           \
        } else if (row < place + n.fresh) {                                                               \
            float each[lanes];                                                                            \
            UNROLL for (int lane = 0; lane < lanes; lane++)                                               \
                each[lane] = new_##name##s_feature(ARGUMENTS, batch, group, row - place, column + lane);  \
            features = vload##lanes(0, each);                                                             \
        }                                                                                                 \
        all_##name##s_store(features, batch, group, row, column);                                         \
    }

// One work-group's FILL_ROWS of one group's cache. A past that already lies in the cache is left alone.
INLINE void fill_cache(PARAMETERS, int batch) {
    int start = FILL_ROWS * peel(&batch, n.fills), group = peel(&batch, n.groups);
    int rows = min(FILL_ROWS, n.count - start), place = span_of(ARGUMENTS, batch).place;
    if (place < 0) {
#if SPANNED
        fail();
#endif
        return;
    }
    FILL_SIDE(key, DEPTH, 8)
    FILL_SIDE(value, WIDTH, 4)
}
#endif
