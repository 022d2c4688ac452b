#include "packing.cl"

KERNEL(gather_weights) {
    int pick = get_global_id(0);
    if (pick >= n.items) return;
    int position = peel(&pick, n.length);
    long index = indices_load(pick);
    if (index < 0) index += n.choices;
    if (index < 0 || index >= n.choices) {
        fail();
        index = 0;
    }
    int k = AXIS ? position : index, column = AXIS ? index : position;
    output_store(right_load(0, shuffled(column), k / CHUNK, k % CHUNK), pick, position);
}
