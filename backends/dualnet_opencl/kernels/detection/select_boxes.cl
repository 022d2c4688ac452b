// A work-group serves one image, and never sorts. In each round it finds the best box that still stands, counts the
// boxes that rank above it to see whether it is a candidate, and strikes out those that it overlaps.

#pragma OPENCL FP_CONTRACT OFF  // the op's definition rounds every product
#define NO_BOX LONG_MIN
#define EACH_BOX(i) for (int i = get_local_id(0); i < n.length; i += GROUP)
#define BOX(i) \
    (float4)(boxes_load(image, i, 0), boxes_load(image, i, 1), boxes_load(image, i, 2), boxes_load(image, i, 3))

// The sum or the largest of all work-items' values.
INLINE long combine(local long *shared, long value, bool sum) {
    int item = get_local_id(0);
    shared[item] = value;
    sync_group();
    for (int reach = GROUP / 2; reach > 0; reach /= 2) {
        if (item < reach)
            shared[item] = sum ? shared[item] + shared[item + reach] : max(shared[item], shared[item + reach]);
        sync_group();
    }
    return shared[0];
}

// Larger for a better score, and of equal scores for the earlier box.
INLINE long key_of(float score, int index) {
    int bits = as_int(isnan(score) ? -INFINITY : score == 0 ? 0 : score);
    return upsample(bits < 0 ? bits ^ INT_MAX : bits, ~(uint)index);
}

INLINE float area(float4 box) { return (box.z - box.x + 1) * (box.w - box.y + 1); }

INLINE bool overlap(float4 a, float4 b, float threshold) {
    float4 common = (float4)(fmax(a.lo, b.lo), fmin(a.hi, b.hi));
    bool touching = common.x <= common.z && common.y <= common.w;
    return touching && area(common) > threshold * (area(a) + area(b) - area(common));
}

KERNEL(select_boxes) {
    local long keys[GROUP], counts[GROUP];  // each is read between the other's barriers
    int image = get_group_id(0);
    global uchar *is_struck = struck + image * n.length;  // a work-item touches only the flags of its own boxes
    long own_best = NO_BOX;
    EACH_BOX(i) {
        is_struck[i] = 0;
        own_best = max(own_best, key_of(scores_load(image, i), i));
    }
    for (int row = 0; row < n.places; row++) {
        long best = combine(keys, own_best, false), above = 0;
        int chosen = best == NO_BOX ? 0 : ~(uint)best;
        float4 box = BOX(chosen);
        own_best = NO_BOX;
        if (best != NO_BOX) EACH_BOX(i) {
            long key = key_of(scores_load(image, i), i);
            above += key > best;
            if (is_struck[i]) continue;
            if (i == chosen || overlap(box, BOX(i), n.threshold)) is_struck[i] = 1;
            else own_best = max(own_best, key);
        }
        bool kept = combine(counts, above, true) < n.candidates && best != NO_BOX;
        if (!kept) own_best = NO_BOX;
        if (get_local_id(0) == 0) {
            rows_store(kept ? image : -1, image, row, 0);
            for (int corner = 0; corner < 4; corner++)
                rows_store(kept ? lane_of(box, corner) : 0, image, row, corner + 1);
        }
    }
}
