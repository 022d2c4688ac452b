// An elementwise expression, four columns to a work-item. All of the work is in `finish`.
KERNEL(map) {
    int row = get_global_id(0);
    if (row >= n.items) return;
    int column = 4 * peel(&row, n.vectors);
    finish(row, column);
}
