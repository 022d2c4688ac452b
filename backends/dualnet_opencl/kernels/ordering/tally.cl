#include "counting_shares.cl"

KERNEL(tally) {
    local int counts[GROUP];
    bool leads = get_local_id(0) == 0;
    int count = true_before(ARGUMENTS, counts, leads ? GROUP : 0);
    if (leads) output_store(count, get_group_id(0));
}
