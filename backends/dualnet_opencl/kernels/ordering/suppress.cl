#include "keys.cl"

// A group takes one class's candidates in order, CHUNK at a time. All its work-items compare the chunk with the kept
// boxes and with itself. Then each settles the chunk from those bits, so that all agree without another exchange.

#pragma OPENCL FP_CONTRACT OFF  // the op's definition rounds every product
#define CHUNK (GROUP < 32 ? GROUP : 32)
#define HELPERS (GROUP / CHUNK)

INLINE float area(float4 box) {
    return INCLUSIVE ? (box.z - box.x + 1) * (box.w - box.y + 1) : (box.z - box.x) * (box.w - box.y);
}

INLINE float4 box_at(PARAMETERS, int image, int i) {
    float2 a = (float2)(boxes_load(image, i, 0), boxes_load(image, i, 1));
    float2 b = (float2)(boxes_load(image, i, 2), boxes_load(image, i, 3));
    return INCLUSIVE ? (float4)(a, b) : (float4)(LEAST(a, b), GREATEST(a, b));
}

INLINE bool clash(float4 a, float4 b, float overlap) {
    float4 common = (float4)(fmax(a.lo, b.lo), fmin(a.hi, b.hi));
#if INCLUSIVE
    return common.x <= common.z && common.y <= common.w && area(common) > overlap * (area(a) + area(b) - area(common));
#else
    float shared = fmax(common.z - common.x, 0) * fmax(common.w - common.y, 0);
    return (area(a) > 0 && area(b) > 0 ? shared / (area(a) + area(b) - shared) : 0) > overlap;
#endif
}

KERNEL(suppress) {
    local float4 chunk[CHUNK];
    local uint rivals[CHUNK];  // the earlier boxes of the chunk that clash with each, and its own bit if it is out
    int item = get_local_id(0), own = item % CHUNK, helper = item / CHUNK, line = get_group_id(0);
    int image = divide(line, n.classes), kept = 0, count = 0;
    global const Key *ranking = KEYS + line * n.keys_length;
    global float4 *kept_boxes = (global float4 *)room + line * n.most;
    Rank too_low = ~rank_of_float(as_uint(n.least), false);
    for (int high = n.candidates; count < high;) {
        int middle = count + (high - count) / 2;
        if (n.takes_all || (!isnan(n.least) && rank_of(ranking[middle]) < too_low)) count = middle + 1;
        else high = middle;
    }
    for (int first = 0; first < count && kept < n.most; first += CHUNK) {
        int position = position_of(ranking[min(first + own, count - 1)]);
        float4 box = box_at(ARGUMENTS, image, position);
        if (helper == 0) chunk[own] = box, rivals[own] = (uint)(first + own >= count) << own;
        sync_group();
        uint found = 0;
        for (int i = helper; i < kept && !found; i += HELPERS) found = (uint)clash(kept_boxes[i], box, n.overlap) << own;
        for (int i = helper; i < own; i += HELPERS) found |= (uint)clash(chunk[i], box, n.overlap) << i;
        if (found) atomic_or(&rivals[own], found);
        sync_group();
        uint standing = 0;
        for (int i = 0; i < CHUNK; i++) standing |= (uint)!(rivals[i] & (standing | 1u << i)) << i;
        int place = kept + popcount(standing & ((1u << own) - 1));
        if (helper == 0 && standing >> own & 1 && place < n.most) {
            kept_boxes[place] = box;
            chosen_store(position, line, place);
        }
        kept += popcount(standing);
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    }
    for (int place = kept + item; place < n.most; place += GROUP) chosen_store(-1, line, place);
}
