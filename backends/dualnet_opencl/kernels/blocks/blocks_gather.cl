#include "blocks_weights.cl"

KERNEL(blocks_gather) {
    int pick = get_global_id(0);
    if (pick >= n.items) return;
    int term = 4 * peel(&pick, n.vectors);
    long index = indices_load(pick);
    if (index < 0) index += n.choices;
    bool inside = index >= 0 && index < n.choices;
#if !LENIENT
    if (!inside) fail();
#endif
    output_store(inside ? four_weights(ARGUMENTS, (int)index, term) : 0, pick, term);
}
