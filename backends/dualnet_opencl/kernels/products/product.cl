// What the tiled products share: a work-group's tile, and where the left matrix lies under a window.

#include "packing.cl"
#include "sums.cl"

typedef struct {
    int batch, row, column;
    int first_k, end_k;
    int plane;  // the first coordinate of the result: the batch, counted through all the parts of k
} Tile;

// Neighbouring groups share their rows, so the left matrix passes through the cache once.
INLINE Tile my_tile(Sizes n) {
    Tile tile;
    int index = get_group_id(0);
    tile.column = TILE_N * peel(&index, n.column_tiles);
    tile.row = TILE_M * peel(&index, n.row_tiles);
    tile.plane = index;
    tile.batch = peel(&index, n.batch);
    tile.first_k = index * n.part_depth;
    tile.end_k = min(tile.first_k + n.part_depth, n.depth);
    return tile;
}

// A row of the left matrix, and a position along k. Without a window they are just those numbers.
typedef struct {
    int image, y, x;
} Row;

typedef struct {
    int channel, y, x;
} Tap;

#if WINDOWED
INLINE Row row_at(Sizes n, int index) {
    Row row;
    row.x = peel(&index, n.out_width) * n.stride_x - n.before_x;
    row.y = peel(&index, n.out_height) * n.stride_y - n.before_y;
    row.image = index;
    return row;
}

INLINE Tap tap_at(Sizes n, int k) {
    Tap tap;
    tap.channel = peel(&k, n.channels);
    tap.x = peel(&k, n.taps_x) * n.dilation_x;
    tap.y = k * n.dilation_y;
    return tap;
}

#define IN_IMAGE(row, tap) (within(row.y + tap.y, n.height) & within(row.x + tap.x, n.width))
#define LEFT(access, batch, row, tap) access(row.image, row.y + tap.y, row.x + tap.x, batch, tap.channel)
#else
INLINE Row row_at(Sizes n, int index) {
    Row row = {index, 0, 0};
    return row;
}

INLINE Tap tap_at(Sizes n, int k) {
    Tap tap = {k, 0, 0};
    return tap;
}

#define IN_IMAGE(row, tap) true
#define LEFT(access, batch, row, tap) access(batch, row.image, tap.channel)
#endif
