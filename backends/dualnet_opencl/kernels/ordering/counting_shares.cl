// Each work-item has SHARE consecutive elements of its group's block of the mask.
#define SHARE (BLOCK / GROUP)
#define EACH_OWN(i) for (int i = get_global_id(0) * SHARE, end = min(i + SHARE, n.size); i < end; i++)

// How many are true in the shares of the group's first `items` work-items.
INLINE int true_before(PARAMETERS, local int *counts, int items) {
    int count = 0;
    EACH_OWN(i) count += mask_load(i) != 0;
    counts[get_local_id(0)] = count;
    sync_group();
    count = 0;
    for (int item = 0; item < items; item++) count += counts[item];
    return count;
}
