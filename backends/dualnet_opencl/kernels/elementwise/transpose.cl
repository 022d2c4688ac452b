// A copy between tensors whose fastest axes differ. Squares pass through local memory, so both sides move in runs.

#define SIDE 32

KERNEL(transpose) {
    local real square[SIDE][SIDE + 1];  // the spare column spreads a column over the banks
    int item = get_local_id(0);  // Intel's vectoriser makes code that crashes if this is divided as a size_t
    int batch = get_group_id(0), along = item % SIDE, first = item / SIDE;
    int left = SIDE * peel(&batch, n.squares_across), top = SIDE * peel(&batch, n.squares_down);
    GPU_UNROLL for (int pass = 0; pass < SIDE; pass += GROUP / SIDE) {
        int i = first + pass;
        square[i][along] = input_load(batch, min(top + along, n.rows - 1), min(left + i, n.columns - 1));
    }
    sync_group();
    GPU_UNROLL for (int pass = 0; pass < SIDE; pass += GROUP / SIDE) {
        int i = first + pass;
        if (top + i < n.rows && left + along < n.columns) output_store(square[along][i], batch, top + i, left + along);
    }
}
