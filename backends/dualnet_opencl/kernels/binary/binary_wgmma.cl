// Hopper's 1-bit tensor cores. A group keeps the weights of PANEL features in local memory, and takes the same pixels
// of one image after another through them, so it works out its addresses and borders once. A warp has 16 pixels, whose
// windows go from the cache to its registers. As in `binary_mma.cl`, columns of ones count the windows' set bits.
//
// `hopper.py` says how these instructions get past the compiler, and `warpgroups.py` writes MULTIPLY.
#include "binary_layer.cl"
#include "binary_warp.cl"
#include "ptx.cl"

#define QUOTED(text) #text
#define DIGITS(number) QUOTED(number)
#define COLUMNS (PANEL + 16)
#define DEPTH (PIECE == 4 ? 2 : 1)  // products that one round of loads feeds
#define STEPS (ROUNDS * DEPTH)      // products in a burst
#define WEIGHT_BYTES (BURSTS * STEPS * 32 * COLUMNS)
#define MEMBER ((uint)get_local_id(0) % 4)
#define ROW(r) ((int)get_local_id(0) / 32 * 16 + (int)get_local_id(0) % 32 / 4 + 8 * (r))
// Unrolled, the taps are constants, but the compiler keeps the offsets of them all in registers, if it has those.
#if BURSTS <= 3 && PIECE > 1 && GROUP <= 512 && PLANES == 1 && !BORDERED
#define UNROLL_BURSTS UNROLL
#else
#define UNROLL_BURSTS _Pragma("unroll 1")
#endif

#include "binary_wgmma_results.cl"

// Leaves `to` as it is if any of the tap's bits is set in `outside`. Spelled out, so that it takes no branch.
INLINE void load_piece(uint *to, global const uint *images, uint word, uint outside, uint tap) {
#define IF_INSIDE(outside, tap, word, images)                                                         \
    "{.reg .pred p; .reg .b32 t; .reg .b64 a; and.b32 t, " outside ", " tap "; setp.eq.u32 p, t, 0; " \
    "mad.wide.u32 a, " word ", 4, " images "; @p "
#define WHERE "r"(outside), "r"(tap), "r"(word), "l"(images)
#if PIECE == 4
    asm volatile(IF_INSIDE("%4", "%5", "%6", "%7") "ld.global.v4.u32 {%0, %1, %2, %3}, [a];}"
                 : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3]) : WHERE);
#elif PIECE == 2
    asm volatile(IF_INSIDE("%2", "%3", "%4", "%5") "ld.global.v2.u32 {%0, %1}, [a];}"
                 : "+r"(to[0]), "+r"(to[1]) : WHERE);
#else
    asm volatile(IF_INSIDE("%1", "%2", "%3", "%4") "ld.global.u32 %0, [a];}" : "+r"(to[0]) : WHERE);
#endif
}

INLINE void clear_words(uint words[2][2 * STEPS]) {
    UNROLL for (int r = 0; r < 2; r++) UNROLL for (int i = 0; i < 2 * STEPS; i++) words[r][i] = 0;
}

INLINE void load_burst(Sizes n, uint words[2][2 * STEPS], global const uint *images, const uint *corner,
                       const uint *outside, uint burst) {
    if (BURSTS > 1) clear_words(words);  // or else the same ones stay clear all along
    UNROLL for (uint at = 0; at < 2 * STEPS; at += PIECE) {
        uint round_start = (burst * ROUNDS + at / (2 * DEPTH)) * 8 * DEPTH;
        uint mine = MEMBER * 2 * DEPTH + at % (2 * DEPTH);
        // Spelled so that the compiler sees what all members have in common.
        uint i = (round_start + (ROW_WORDS % (8 * DEPTH) ? mine : 0)) / ROW_WORDS, start = round_start - i * ROW_WORDS;
        uint j = (start + (TAP_WORDS % (8 * DEPTH) ? mine : 0)) / TAP_WORDS;
        uint offset = (i * n.dilation_y * n.width + j * (n.dilation_x - 1)) * TAP_WORDS + start + mine;
        uint tap = 1u << min(i, 15u) | 0x10000u << min(j, 15u);
        UNROLL for (int r = 0; r < 2; r++) load_piece(words[r] + at, images, corner[r] + offset, outside[r], tap);
    }
}

KERNEL(binary_wgmma) {
    uint item = get_local_id(0), base;
    // Declared here, since the compiler allows no more than 48 KB.
    asm volatile(HOPPER ".shared .align 128 .b8 held[" DIGITS(LOCAL_BYTES) "];\nmov.u32 %0, 0;\n"
                 HOPPER "mov.u32 %0, held;\n" : "=r"(base));
    int bundle = get_group_id(0), panel = peel(&bundle, n.panels), part = peel(&bundle, n.parts);
    int first = bundle * n.bundle_pixels + part * n.part_pixels;
    int rows = min(n.part_pixels, n.bundle_pixels - part * n.part_pixels);
    global const uint *images = input;
    uint corner[2], outside[2], words[2][2 * STEPS];
    Biases mine;
    UNROLL for (int r = 0; r < 2; r++) {
        Window at = window_of(n, first + ROW(r));
        corner[r] = word_at(n, at.image, at.top, at.left);
        outside[r] = taps_outside(n, at);
        mine.at[r] = at.biases_at;
    }
    clear_words(words);
    load_burst(n, words, images, corner, outside, 0);
    keep_biases(ARGUMENTS, &mine, panel);

    // After the first loads, or the assembler would start those only once the weights have arrived.
    global const uint *weights = filters + panel * (WEIGHT_BYTES / 4);
    _Pragma("unroll 4") for (uint at = 16 * item; at < WEIGHT_BYTES; at += 16 * GROUP)
        copy_async(base + at, (global const half *)(weights + at / 4), 16);
    end_copy_batch();
    await_all_copies_but(0);
    asm volatile(HOPPER "fence.proxy.async.shared::cta;\n" ::: "memory");
    sync_group();

    uint sums[COLUMNS / 2];
    UNROLL for (int i = 0; i < COLUMNS / 2; i++) sums[i] = 0;
#pragma unroll 1
    for (int left = n.pixels - first; left > 0; left -= n.leap_pixels) {
        UNROLL_BURSTS for (uint burst = 0; burst < BURSTS; burst++) {
            uint fragments[STEPS][4];
            UNROLL for (int step = 0; step < STEPS; step++) UNROLL for (int i = 0; i < 4; i++) {
                fragments[step][i] = words[i % 2][2 * step + i / 2];
                asm volatile("" : "+r"(fragments[step][i]));  // no moving them after the fence
            }
            bool is_last = burst == BURSTS - 1;
            if (is_last) {
                images += n.leap_words;
                UNROLL for (int r = 0; r < 2; r++) outside[r] = ROW(r) < left - n.leap_pixels ? outside[r] : ~0u;
            }
            load_burst(n, words, images, corner, outside, is_last ? 0 : burst + 1);

            asm volatile(HOPPER "wgmma.fence.sync.aligned;\n" ::: "memory");
            UNROLL for (int step = 0; step < STEPS; step++) {
                // In units of 16 bytes: from eight columns to the next, from half a step to the next, and the start.
                uint start = (base & 0x3FFFF) / 16 + (burst * STEPS + step) * 2 * COLUMNS;
                MULTIPLY(sums, fragments[step], upsample(8u, (COLUMNS << 16) + start), step ? 1 : burst);
            }
            asm volatile(HOPPER "wgmma.commit_group.sync.aligned;\n" ::: "memory");
            asm volatile(HOPPER "wgmma.wait_group.sync.aligned 0;\n" ::: "memory");
            UNROLL for (int i = 0; i < COLUMNS / 2; i++) asm volatile("" : "+r"(sums[i]));  // no reading them earlier
        }
        finish_tile(ARGUMENTS, sums, &mine, panel, n.pixels - left, min(rows, left), base + WEIGHT_BYTES);
    }
}
