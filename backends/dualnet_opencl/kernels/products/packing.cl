// Where a column lies in packed weights. The function is its own inverse.
//
// A tensor core leaves a work-item with two adjacent columns of every eight. Shuffling each 32 columns of the weights
// makes that eight adjacent results, which go to memory as one vector.
INLINE int shuffled(int column) {
    return CHUNK == 8 ? (column & ~30) | (column >> 2 & 6) | (column << 2 & 24) : column;
}
