// The portable product. A group computes TILE_M x TILE_N results, and a work-item ITEM_M x ITEM_N of them in registers.
// While one slab of TILE_K is multiplied from local memory, the next one is on its way through registers.

#include "product.cl"

#define ITEMS_M (TILE_M / ITEM_M)
#define ITEMS_N (TILE_N / ITEM_N)
#define LEFT_LOADS ((TILE_M * TILE_K / 4 + GROUP - 1) / GROUP)
#define RIGHT_LOADS ((TILE_N * TILE_K / 4 + GROUP - 1) / GROUP)
// Row lengths in local memory. The left one has a margin, which spreads a transposing store over the banks.
#define LEFT_PITCH (TILE_M + 4)
#define RIGHT_PITCH (TILE_N + 4)

// Which row and k of the slab a work-item's i-th vector starts at. Neighbours take what is adjacent in memory.
#define LEFT_K (4 * (item % (TILE_K / 4)))
#define LEFT_ROW(i) ((item + (i) * GROUP) / (TILE_K / 4))
#if RIGHT_BY_ROWS
#define RIGHT_K(i) ((item + (i) * GROUP) / (TILE_N / 4))
#define RIGHT_COLUMN(i) (4 * ((item + (i) * GROUP) % (TILE_N / 4)))
#elif CHUNK
#define RIGHT_K(i) (4 * ((item + (i) * GROUP) / TILE_N))
#define RIGHT_COLUMN(i) ((item + (i) * GROUP) % TILE_N)
#else
#define RIGHT_K(i) LEFT_K
#define RIGHT_COLUMN(i) LEFT_ROW(i)
#endif
#define LAST_FOUR_COLUMNS ((n.columns - 1) & ~3)
#define LOADS_LEFT(i) (TILE_M * TILE_K / 4 % GROUP == 0 || item + (i) * GROUP < TILE_M * TILE_K / 4)
#define LOADS_RIGHT(i) (TILE_N * TILE_K / 4 % GROUP == 0 || item + (i) * GROUP < TILE_N * TILE_K / 4)

typedef struct {
    sum4 lefts[LEFT_LOADS], rights[RIGHT_LOADS];
} Share;

// Rows and columns past the end repeat the last ones. Past the end of k all is zero.
INLINE void fetch(PARAMETERS, Share *share, Tile tile, const Row *rows, int k) {
    int item = get_local_id(0);
    Tap tap = tap_at(n, k + LEFT_K);
    GPU_UNROLL for (int i = 0; i < LEFT_LOADS; i++) {
        bool present = (k + LEFT_K < tile.end_k) & IN_IMAGE(rows[i], tap);
        if (CHUNK == 8) present &= tap.channel < n.left_extent;  // such weights may have a whole vector of filling
        share->lefts[i] = present ? LEFT(left_load, tile.batch, rows[i], tap) : 0;
    }
    GPU_UNROLL for (int i = 0; i < RIGHT_LOADS; i++) {
        uint at = k + RIGHT_K(i);
        int column = min((tile.column + RIGHT_COLUMN(i)) & ~3, LAST_FOUR_COLUMNS) + RIGHT_COLUMN(i) % 4;
        column = min(column, n.columns - 1);
#if RIGHT_BY_ROWS
        share->rights[i] = at < tile.end_k ? right_load(tile.batch, at, column) : 0;
#elif CHUNK
        share->rights[i] = at < tile.end_k ? right_load(tile.batch, shuffled(column), at / CHUNK, at % CHUNK) : 0;
#else
        share->rights[i] = at < tile.end_k ? right_load(tile.batch, column, at) : 0;
#endif
    }
}

INLINE void scatter(sum4 value, local sum *to, int step) {
    to[0] = value.x, to[step] = value.y, to[2 * step] = value.z, to[3 * step] = value.w;
}

INLINE void deposit(const Share *share, local sum *left_slab, local sum *right_slab) {
    int item = get_local_id(0);
    GPU_UNROLL for (int i = 0; i < LEFT_LOADS; i++)
        if (LOADS_LEFT(i)) scatter(share->lefts[i], left_slab + LEFT_K * LEFT_PITCH + LEFT_ROW(i), LEFT_PITCH);
    GPU_UNROLL for (int i = 0; i < RIGHT_LOADS; i++) {
        if (!LOADS_RIGHT(i)) continue;
        local sum *to = right_slab + RIGHT_K(i) * RIGHT_PITCH + RIGHT_COLUMN(i);
        if (RIGHT_BY_ROWS) *(local sum4 *)to = share->rights[i];
        else scatter(share->rights[i], to, RIGHT_PITCH);
    }
}

KERNEL(product_tiled) {
    local sum4 left_slabs[2][TILE_K * LEFT_PITCH / 4], right_slabs[2][TILE_K * RIGHT_PITCH / 4];
    int item = get_local_id(0);
    Tile tile = my_tile(n);
    // Thirty-two neighbours form a patch of 4 x 8, the shape that reads the least local memory.
    int across = item % 8 + item / 32 % (ITEMS_N / 8) * 8, down = item / 8 % 4 + item / 32 / (ITEMS_N / 8) * 4;

    Row rows[LEFT_LOADS];
    GPU_UNROLL for (int i = 0; i < LEFT_LOADS; i++) rows[i] = row_at(n, min(tile.row + LEFT_ROW(i), n.rows - 1));
    sum4 sums[ITEM_M][ITEM_N / 4];
    UNROLL for (int i = 0; i < ITEM_M; i++) UNROLL for (int j = 0; j < ITEM_N / 4; j++) sums[i][j] = 0;

    Share share;
    if (GPU) fetch(ARGUMENTS, &share, tile, rows, tile.first_k);
    int slab = 0;
    for (int k = tile.first_k; k < tile.end_k; k += TILE_K, slab ^= 1) {
        if (!GPU) fetch(ARGUMENTS, &share, tile, rows, k);
        deposit(&share, (local sum *)left_slabs[slab], (local sum *)right_slabs[slab]);
        sync_group();
        if (GPU) fetch(ARGUMENTS, &share, tile, rows, k + TILE_K);
        GPU_UNROLL for (int step = 0; step < TILE_K; step++) {
            sum4 b[ITEM_N / 4];
            UNROLL for (int j = 0; j < ITEM_N / 4; j++)
                b[j] = right_slabs[slab][step * RIGHT_PITCH / 4 + j * ITEMS_N + across];
            UNROLL for (int i = 0; i < ITEM_M; i += 4) {
                sum4 a = left_slabs[slab][step * LEFT_PITCH / 4 + i / 4 * ITEMS_M + down];
                UNROLL for (int j = 0; j < ITEM_N / 4; j++) {
                    sums[i][j] += a.x * b[j];
                    sums[i + 1][j] += a.y * b[j];
                    sums[i + 2][j] += a.z * b[j];
                    sums[i + 3][j] += a.w * b[j];
                }
            }
        }
    }

    GPU_UNROLL for (int i = 0; i < ITEM_M; i++) {
        int row = tile.row + 4 * (i / 4 * ITEMS_M + down) + i % 4;
        GPU_UNROLL for (int j = 0; j < ITEM_N / 4; j++) {
            int column = tile.column + 4 * (j * ITEMS_N + across);
            // NVIDIA lets a repeat be stored over its original, and without the branch starts all loads at once.
            if (PTX || (row < n.rows && column < n.columns))
                finish(sums[i][j], tile.plane, min(row, n.rows - 1), min(column, LAST_FOUR_COLUMNS));
        }
    }
}
