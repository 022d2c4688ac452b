// Attention for a few queries. A work-group takes one query of HEADS heads that share their keys, and one part of
// those keys, GROUP at a time. For the scores a work-item has one key. For the sums it has four columns of every
// SLOTS-th value, with a running softmax of its own, so that the group reduces only once, at the end.
//
// Further work-groups fill the cache meanwhile. The others never read it: they have the past and the new rows.

#if PTX >= 80
#include "ptx.cl"
#endif
#include "reach.cl"
#include "cache.cl"

#define COLUMNS (WIDTH / 4)
#define SLOTS (GROUP / COLUMNS)
#define EACH_HEAD UNROLL for (int h = 0; h < HEADS; h++)
#define HEAD(h) (group * n.group_size + min(tile * HEADS + (h), n.group_size - 1))

#define ADD_PRODUCTS(key_features)                               \
    UNROLL for (int d = 0; d < DEPTH / 8; d++) {                 \
        float8 features = key_features;                          \
        EACH_HEAD {                                              \
            float8 terms = asking[h][d] * features;              \
            products[h] += terms.lo + terms.hi;                  \
        }                                                        \
    }
#define ADD_VALUE(value_features)                                \
    {                                                            \
        float4 features = value_features;                        \
        EACH_HEAD {                                              \
            float weight = exp(scores[h][j] - reference(top[h])); \
            total[h] += weight;                                  \
            sums[h] += weight * features;                        \
        }                                                        \
    }

KERNEL(attention_few) {
    local float8 asking[HEADS][DEPTH / 8];
    local float scores[HEADS][GROUP];
    local float4 slot_sums[HEADS][GROUP];
    local float2 slot_powers[HEADS][SLOTS];
    int item = get_local_id(0), batch = get_group_id(0);
#if CACHED
    local float8 fresh_keys[MOST_FRESH][DEPTH / 8];
    local float4 fresh_values[MOST_FRESH][COLUMNS];
    if (batch >= n.attending) {
        fill_cache(ARGUMENTS, batch - n.attending);
        return;
    }
#endif
    int tile = peel(&batch, n.tiles), row = peel(&batch, n.queries_each), group = peel(&batch, n.groups);
    int part = peel(&batch, n.parts), slot = item / COLUMNS, column = item % COLUMNS;

#if STORED && PTX >= 80
    // The weights have long pushed these rows out of the device's cache, and their loads must wait for the queries.
    int early = part * n.part_length + item;
    if (early < n.stored) {
        prefetch_line(keys + keys_at(batch, group, early, 0));
        prefetch_line(values + values_at(batch, group, early, 0));
    }
#endif
    Span span = span_of(ARGUMENTS, batch);
    // One loop, so that different work-items wait for the queries, the new keys and the new values at the same time.
    for (int i = item; i < HEADS * DEPTH + CACHED * n.fresh * (DEPTH + WIDTH); i += GROUP) {
        int k = i - HEADS * DEPTH, v = k - n.fresh * DEPTH;
        if (k < 0) ((local float *)asking)[i] = queries_feature(ARGUMENTS, batch, HEAD(i / DEPTH), row, i % DEPTH);
#if CACHED
        else if (v < 0) ((local float *)fresh_keys)[k] = new_keys_feature(ARGUMENTS, batch, group, k / DEPTH, k % DEPTH);
        else ((local float *)fresh_values)[v] = new_values_feature(ARGUMENTS, batch, group, v / WIDTH, v % WIDTH);
#endif
    }
    int2 reach = reach_of(n, span, row, row + 1);
    int start = max(reach.x, part * n.part_length), stop = min(reach.y, (part + 1) * n.part_length);
    int place = CACHED ? span.place : n.count;

    float top[HEADS], total[HEADS];
    float4 sums[HEADS];
    EACH_HEAD top[h] = -INFINITY, total[h] = 0, sums[h] = 0;
    for (int first = start; first < stop; first += GROUP) {
        sync_group();
        int key = first + item, count = min(GROUP, stop - first);
        if (item < count) {
            float4 products[HEADS];
            EACH_HEAD products[h] = 0;
#if STORED
            if (key < place) ADD_PRODUCTS(keys_load(batch, group, key, 8 * d))
#endif
#if CACHED
            if (key >= place) ADD_PRODUCTS(fresh_keys[key - place][d])
#endif
            EACH_HEAD {
                float score = SCALED((products[h].x + products[h].y) + (products[h].z + products[h].w));
#if MASKED
                score += mask_load(batch, HEAD(h), row, key);
#endif
                scores[h][item] = score;
            }
        }
        sync_group();
        if (slot < SLOTS) {
            EACH_HEAD {
                float new_top = top[h];
                for (int j = slot; j < count; j += SLOTS) new_top = fmax(new_top, scores[h][j]);
                float fading = exp(top[h] - reference(new_top));
                top[h] = new_top, total[h] *= fading, sums[h] *= fading;
            }
            int j = slot;
#if STORED
#if GPU
#pragma unroll 8
#endif
            for (; j < min(count, place - first); j += SLOTS) ADD_VALUE(values_load(batch, group, first + j, 4 * column))
#endif
#if CACHED
            for (; j < count; j += SLOTS) ADD_VALUE(fresh_values[first + j - place][column])
#endif
        }
    }

    EACH_HEAD {
        slot_sums[h][item] = sums[h];
        if (column == 0 && slot < SLOTS) slot_powers[h][slot] = (float2)(top[h], total[h]);
    }
    sync_group();
    for (int i = item; i < min(HEADS, n.group_size - tile * HEADS) * COLUMNS; i += GROUP) {
        int h = i / COLUMNS, own = i % COLUMNS;
        float highest = -INFINITY, whole = 0;
        float4 sum = 0;
        GPU_UNROLL for (int s = 0; s < SLOTS; s++) highest = fmax(highest, slot_powers[h][s].x);
        GPU_UNROLL for (int s = 0; s < SLOTS; s++) {
            float fading = exp(slot_powers[h][s].x - reference(highest));
            whole += fading * slot_powers[h][s].y;
            sum += fading * slot_sums[h][s * COLUMNS + own];
        }
#if SPLIT
        int result = (batch * n.groups.size * n.group_size + HEAD(h)) * n.rows + row;
        summaries_store(sum, result, part, 4 + 4 * own);
        if (own == 0) summaries_store((float4)(highest, whole, 0, 0), result, part, 0);
#else
        finish(is_blank(n, whole) ? 0 : sum / whole, batch, HEAD(h), row, 4 * own);
#endif
    }
}
