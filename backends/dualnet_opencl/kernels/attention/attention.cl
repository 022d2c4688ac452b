// A work-item keeps one query and its result in registers, and all read the same keys from local memory.
// SHARES work-items take each query, with AT_ONCE of each block's keys apiece, and merge at the end.

#include "reach.cl"

#define BLOCK (SHARES * AT_ONCE)

KERNEL(attention) {
    local float4 block_keys[BLOCK][DEPTH / 4], block_values[BLOCK][WIDTH / 4], handed_over[WIDTH / 4 + 1][QUERIES];
    int item = get_local_id(0), share = item / QUERIES, batch = get_group_id(0);
    int first_row = QUERIES * peel(&batch, n.tiles), head = peel(&batch, n.heads), group = divide(head, n.sharing);
    int row = first_row + item % QUERIES, query_row = min(row, n.rows - 1);
    Span span = span_of(ARGUMENTS, batch);
    int2 ours = reach_of(n, span, first_row, min(first_row + QUERIES, n.rows)), own = reach_of(n, span, row, row + 1);
    own.y = min(own.y, ours.y);

    float4 query[DEPTH / 4], result[WIDTH / 4];
    GPU_UNROLL for (int d = 0; d < DEPTH / 4; d++) query[d] = queries_load(batch, head, query_row, 4 * d);
    GPU_UNROLL for (int w = 0; w < WIDTH / 4; w++) result[w] = 0;
    float top = -INFINITY, total = 0;

    for (int first = ours.x; first < ours.y; first += BLOCK) {
        GPU_UNROLL for (int pass = 0; pass < BLOCK * DEPTH / 4; pass += GROUP) {
            int key = (pass + item) / (DEPTH / 4), d = (pass + item) % (DEPTH / 4);
            if (key < BLOCK) block_keys[key][d] = keys_load(batch, group, min(first + key, ours.y - 1), 4 * d);
        }
        GPU_UNROLL for (int pass = 0; pass < BLOCK * WIDTH / 4; pass += GROUP) {
            int key = (pass + item) / (WIDTH / 4), w = (pass + item) % (WIDTH / 4);
            if (key < BLOCK) block_values[key][w] = values_load(batch, group, min(first + key, ours.y - 1), 4 * w);
        }
        sync_group();
        int mine = share * AT_ONCE;
        if (first + mine < own.y) {
            float scores[AT_ONCE], new_top = top;
            GPU_UNROLL for (int j = 0; j < AT_ONCE; j++) {
                float4 sums = 0;
                UNROLL for (int d = 0; d < DEPTH / 4; d++) sums += query[d] * block_keys[mine + j][d];
                float score = SCALED((sums.x + sums.y) + (sums.z + sums.w));
#if MASKED
                score += mask_load(batch, head, query_row, min(first + mine + j, n.count - 1));
#endif
                scores[j] = reaches(own, first + mine + j) ? score : -INFINITY;
                new_top = fmax(new_top, scores[j]);
            }
            float fading = exp(top - reference(new_top));
            top = new_top;
            total *= fading;
            GPU_UNROLL for (int w = 0; w < WIDTH / 4; w++) result[w] *= fading;
            GPU_UNROLL for (int j = 0; j < AT_ONCE; j++) {
                float weight = exp(scores[j] - reference(top));
                total += weight;
                UNROLL for (int w = 0; w < WIDTH / 4; w++) result[w] += weight * block_values[mine + j][w];
            }
        }
        sync_group();
    }

    for (int giver = 1; giver < SHARES; giver++) {
        if (share == giver) {
            GPU_UNROLL for (int w = 0; w < WIDTH / 4; w++) handed_over[w][item % QUERIES] = result[w];
            handed_over[WIDTH / 4][item % QUERIES] = (float4)(top, total, 0, 0);
        }
        sync_group();
        if (share == 0) {
            float4 other = handed_over[WIDTH / 4][item];
            float new_top = fmax(top, other.x);
            float own_part = exp(top - reference(new_top)), other_part = exp(other.x - reference(new_top));
            top = new_top;
            total = total * own_part + other.y * other_part;
            GPU_UNROLL for (int w = 0; w < WIDTH / 4; w++)
                result[w] = result[w] * own_part + handed_over[w][item] * other_part;
        }
        sync_group();
    }

    if (share > 0 || row >= n.rows) return;
    bool blank = is_blank(n, total);
    float inverse = 1 / total;
    GPU_UNROLL for (int w = 0; w < WIDTH / 4; w++) finish(blank ? 0 : result[w] * inverse, batch, head, row, 4 * w);
}
