// One that is out of range fails the run. It counts as 0, since later steps still run.
INLINE int checked_index(PARAMETERS, long index, int size, bool wraps) {
    if (index < 0 && wraps) index += size;
    if (index >= 0 && index < size) return index;
    fail();
    return 0;
}
