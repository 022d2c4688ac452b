// How `binary_wgmma` turns its counts into bits or floats. `finish_tile` stores `rows` pixels from `first` on.

// A lane has two adjacent columns in each block of eight, for each of its two rows.
#define COMMON(r, block, side) sums[4 * (block) + 2 * (r) + (side)]
#define SET(r) COMMON(r, PANEL / 8, 0)
#define KEEPS_BIASES (PLANES == 1 && !BORDERED)

typedef struct {
    int at[2];
    uint4 kept[PANEL / 32];
} Biases;

#if PLANES
// A lane has PANEL / 4 adjacent features. Its two columns of a block are eight features apart, and share a register.
INLINE uint4 four_pairs(PARAMETERS, int at, int plane, int panel, int index) {
    global const uint *pairs = biases + at + (plane * n.panels.size + panel) * (PANEL / 2);
    return ((global const uint4 *)pairs)[MEMBER * (PANEL / 32) + index];
}

INLINE void keep_biases(PARAMETERS, Biases *mine, int panel) {
    UNROLL for (int i = 0; i < PANEL / 32 * KEEPS_BIASES; i++) mine->kept[i] = four_pairs(ARGUMENTS, 0, 0, panel, i);
}

// Sixteen features of the upper row, and then of the lower. Each half of a margin has its top bit set if the sum
// reaches its threshold, and one permutation collects four of those.
INLINE uint sixteen_bits(PARAMETERS, const uint *sums, const Biases *mine, int plane, int panel, int sixteen) {
    uint bits = 0;
    UNROLL for (int index = 2 * sixteen; index < 2 * sixteen + 2; index++) {
        uint margins[2][4];
        UNROLL for (int r = 0; r < 2; r++) {
            uint4 four = KEEPS_BIASES ? mine->kept[index] : four_pairs(ARGUMENTS, mine->at[r], plane, panel, index);
            uint pairs[] = {four.x, four.y, four.z, four.w};
            UNROLL for (int i = 0; i < 4; i++) {
                uint low = times_plus(COMMON(r, 4 * index + i, 0), 2, pairs[i]);
                margins[r][i] = times_plus(COMMON(r, 4 * index + i, 1), 2 << 16, low) - permuted(SET(r), 0, 0x1010);
            }
        }
        UNROLL for (int i = 0; i < 4; i++)
            bits |= permuted(margins[0][i], margins[1][i], 0xFDB9) & 0x01010101u << (index % 2 * 4 + i);
    }
    return bits;
}

INLINE void finish_tile(PARAMETERS, const uint *sums, const Biases *mine, int panel, int first, int rows, uint stage) {
    UNROLL for (int plane = 0; plane < PLANES; plane++) {
        uint bits[PANEL / 64];
        UNROLL for (int i = 0; i < PANEL / 64; i++) bits[i] = sixteen_bits(ARGUMENTS, sums, mine, plane, panel, i);
        int word = (4 * panel + MEMBER) * PANEL / 128 * PLANES + plane;
        UNROLL for (int r = 0; r < 2; r++) {
            global uint *tile = output + (uint)(first * n.out_words);
            uint at = ROW(r) * n.out_words + word;
            if (ROW(r) < rows && word < n.out_words)
#if PANEL == 64
                ((global ushort *)tile)[2 * at + MEMBER % 2] = bits[0] >> 16 * r;
#else
                tile[at] = permuted(bits[0], bits[1], r ? 0x7632 : 0x5410);
#endif
        }
    }
}

#else
INLINE void keep_biases(PARAMETERS, Biases *mine, int panel) {}

// A quad has sixteen adjacent features at a time, and a lane four of them.
INLINE int4 four_sums(PARAMETERS, const uint *sums, const Biases *mine, int panel, int r, int sixteen) {
    int4 bias = ((global const int4 *)(biases + mine->at[r] + panel * PANEL))[4 * sixteen + MEMBER];
    uint4 common = (uint4)(COMMON(r, 2 * sixteen, 0), COMMON(r, 2 * sixteen, 1),
                           COMMON(r, 2 * sixteen + 1, 0), COMMON(r, 2 * sixteen + 1, 1));
    return as_int4(4 * common - 2 * SET(r)) + bias;
}

#if FEATURES_ADJACENT
INLINE void finish_tile(PARAMETERS, const uint *sums, const Biases *mine, int panel, int first, int rows, uint stage) {
    asm volatile("" : "+r"(panel));  // or the compiler keeps each store's offset in a register
    UNROLL for (int r = 0; r < 2; r++) if (ROW(r) < rows) UNROLL for (int i = 0; i < PANEL / 16; i++) {
        int4 four = four_sums(ARGUMENTS, sums, mine, panel, r, i);
        finish_four(ARGUMENTS, four, first + ROW(r), 0, panel * PANEL + 16 * i + 4 * MEMBER);
    }
}

#else
// A store that covers only part of a sector is slow. So 64 features at a time pass through local memory, and leave it
// in the order of the planes: a run of pixels for each of eight features, and then the next image. Where runs are whole
// planes, that is whole sectors for a plane of any size.
#define STAGED(feature, row) (stage + 4 * ((feature) * (GROUP / 2 + 2) + (row)))

INLINE void finish_tile(PARAMETERS, const uint *sums, const Biases *mine, int panel, int first, int rows, uint stage) {
    UNROLL for (int slice = 0; slice < PANEL / 64; slice++) {
        sync_group();
        UNROLL for (int i = 0; i < 4; i++) UNROLL for (int r = 0; r < 2; r++) {
            float4 four = convert_float4(four_sums(ARGUMENTS, sums, mine, panel, r, 4 * slice + i));
            UNROLL for (int j = 0; j < 4; j++) store_local(lane_of(four, j), STAGED(16 * i + 4 * MEMBER + j, ROW(r)));
        }
        sync_group();
#pragma unroll 1
        for (int at = get_local_id(0); at < 8 * n.part_pixels; at += GROUP) {
            int run = at, row = peel(&run, n.run);
            row += run / 8 * n.run.size;
            float values[8];
            UNROLL for (int i = 0; i < 8; i++) values[i] = load_local(STAGED(8 * i + run % 8, row));
            int feature = panel * PANEL + 64 * slice + run % 8;
            if (row < rows) UNROLL for (int i = 0; i < 8; i++)
                if (WHOLE_PANELS || feature + 8 * i < n.features) finish(values[i], first + row, 0, feature + 8 * i);
        }
    }
}
#endif
#endif
