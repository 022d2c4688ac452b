// Weights in blocks. A panel has PANEL columns of a product, which lie side by side in `codes` for each of the file's
// 32-bit words, and in `scales` and `zero_points` for each block. Columns past the end have scales of 0.

#define WORD_TERMS (32 / BITS)
#define BLOCK_WORDS (BLOCK / WORD_TERMS)
#define CODE_MASK ((1u << BITS) - 1)

#define WORDS(column, word) codes_load((uint)(column) / PANEL, word, (uint)(column) % PANEL)
#define SCALES(column, word) scales_load((uint)(column) / PANEL, (uint)(word) / BLOCK_WORDS, (uint)(column) % PANEL)
#if HAS_ZEROS
#define ZEROS(column, word) zero_points_load((uint)(column) / PANEL, (uint)(word) / BLOCK_WORDS, (uint)(column) % PANEL)
#else
#define ZEROS(column, word) (1 << (BITS - 1))
#endif
