// Margins of FILL along up to four coordinates. The first of the five has none.
KERNEL(pad) {
    int i0 = get_global_id(0);
    if (i0 >= n.items) return;
    int i4 = peel(&i0, n.total4), i3 = peel(&i0, n.total3), i2 = peel(&i0, n.total2), i1 = peel(&i0, n.total1);
    int j1 = i1 - n.before1, j2 = i2 - n.before2, j3 = i3 - n.before3, j4 = i4 - n.before4;
    bool inside = within(j1, n.count1) && within(j2, n.count2) && within(j3, n.count3) && within(j4, n.count4);
    output_store(inside ? data_load(i0, j1, j2, j3, j4) : (real)FILL, i0, i1, i2, i3, i4);
}
