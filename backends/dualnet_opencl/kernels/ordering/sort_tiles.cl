#include "keys.cl"
#ifdef BY_PLACE
#include "checked_index.cl"
#endif

INLINE Rank rank_for(PARAMETERS, real value) {
#if defined(BY_PLACE)
    return checked_index(ARGUMENTS, value, n.places, true);
#elif defined(BY_SCORE)
    return ~rank_of_float(as_uint(isnan(value) ? -INFINITY : value), false);
#else
#if FLOATS && WIDE
    Rank rank = rank_of_float(as_ulong(value), isnan(value));
#elif FLOATS
    Rank rank = rank_of_float(as_uint(value), isnan(value));
#else
    Rank rank = (Rank)value ^ (SIGNED ? TOP_BIT : 0);
#endif
#ifdef BY_LARGEST
    rank = ~rank;
#endif
    return rank;
#endif
}

// A bitonic sort of each run of 2^span_bits keys. A group holds one run of a long line, or several short lines.
KERNEL(sort_tiles) {
    local Key tile[TILE];
    int item = get_local_id(0), span = 1 << n.span_bits, first_run = get_group_id(0) * (TILE >> n.span_bits);
    for (int i = item; i < TILE; i += GROUP) {
        int run = first_run + (i >> n.span_bits), outer = run;
        int position = peel(&outer, n.runs) * span + (i & (span - 1)), inner = peel(&outer, n.inner);
        Key key = NO_KEY;
        if (run < n.all_runs && position < n.length)
            key = make_key(rank_for(ARGUMENTS, input_load(outer, position, inner)), position);
        tile[i] = key;
    }
    // Each merge starts by comparing mirror images, so that every run ascends. One loop holds the barrier.
    for (int size = 2, reach = 1; size <= span;) {
        sync_group();
        for (int pair = item; pair < TILE / 2; pair += GROUP) {
            int low = 2 * pair - (pair & (reach - 1)), high = low ^ (2 * reach == size ? size - 1 : reach);
            Key a = tile[low], b = tile[high];
            if (precedes(b, a)) tile[low] = b, tile[high] = a;
        }
        reach = reach > 1 ? reach / 2 : (size *= 2) / 2;
    }
    sync_group();
    for (int i = item; i < TILE; i += GROUP) {
        int run = first_run + (i >> n.span_bits), place = i & (span - 1);
        if (run < n.all_runs && place < n.keys_length) ((global Key *)keys)[run * n.keys_length + place] = tile[i];
    }
}
