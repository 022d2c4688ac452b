// output[outer, pick, inner] = data[outer, indices[pick], inner]
KERNEL(gather) {
    int outer = get_global_id(0);
    if (outer >= n.items) return;
    int inner = 4 * peel(&outer, n.vectors), pick = peel(&outer, n.picks);
    long index = indices_load(pick);
    if (index < 0) index += n.choices;
    if (index < 0 || index >= n.choices) {
        fail();
        index = 0;  // later steps still run, and must not read what was never written
    }
    output_store(data_load(outer, (int)index, inner), outer, pick, inner);
}
