#include "counting_shares.cl"

#define AXIS(axis, size) output_store(peel(&rest, size), axis, place);

KERNEL(positions) {
    local int counts[GROUP];
    int block = get_group_id(0), place = true_before(ARGUMENTS, counts, get_local_id(0));
    if (block > 0) place += ends_load(block - 1);
    EACH_OWN(i) {
        if (!mask_load(i) || !within(place, n.count)) continue;
        int rest = i;
        EACH_INNER_AXIS
        output_store(rest, 0, place);
        place++;
    }
}
