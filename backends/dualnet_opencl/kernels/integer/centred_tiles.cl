// Makes product_tiled.cl read codes less their zero points. What lies past the left matrix's last k counts as 0.
#undef left_load
#undef right_load
INLINE int4 centred_left(PARAMETERS, int4 codes, int k) {
    return select((int4)(0), codes - *left_zero, (int4)(0, 1, 2, 3) + k < n.left_extent);
}
#if WINDOWED
#define left_load(image, y, x, group, k) \
    centred_left(ARGUMENTS, convert_int4(load_left(ARGUMENTS, image, y, x, group, k)), k)
#else
#define left_load(batch, row, k) centred_left(ARGUMENTS, convert_int4(load_left(ARGUMENTS, batch, row, k)), k)
#endif

#define ZERO(batch, column) (int)zeros_load((batch) * n.group_columns + min(column, n.columns - 1))
#if RIGHT_BY_ROWS
#define right_load(batch, k, column)                             \
    (convert_int4(load_right(ARGUMENTS, batch, k, column)) -     \
     (int4)(ZERO(batch, column), ZERO(batch, column + 1), ZERO(batch, column + 2), ZERO(batch, column + 3)))
#elif CHUNK
#define right_load(batch, column, chunk, k) \
    (convert_int4(load_right(ARGUMENTS, batch, column, chunk, k)) - ZERO(batch, column))
#else
#define right_load(batch, column, k) (convert_int4(load_right(ARGUMENTS, batch, column, k)) - ZERO(batch, column))
#endif
