// The product of any type, straight from its definition.
KERNEL(matmul_plain) {
    int batch = get_global_id(0);
    if (batch >= n.items) return;
    int column = 4 * peel(&batch, n.vectors), row = peel(&batch, n.rows);
    reals total = 0;
    for (int k = 0; k < n.depth; k++) total += left_load(batch, row, k) * right_load(batch, k, column);
    finish(total, batch, row, column);
}
