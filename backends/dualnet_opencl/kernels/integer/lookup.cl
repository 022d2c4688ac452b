// The table's 256 bytes stay in the nearest cache.
KERNEL(lookup) {
    int row = get_global_id(0);
    if (row >= n.items) return;
    int column = 4 * peel(&row, n.vectors);
    uchar4 at = input_load(row, column);
    output_store((uchar4)(table[at.x], table[at.y], table[at.z], table[at.w]), row, column);
}
