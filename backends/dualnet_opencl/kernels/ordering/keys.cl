// An element's rank and position, as `sorting.py` describes. NO_KEY fills runs up, and follows every real key.
#if WIDE
typedef ulong2 Key;
typedef ulong Rank;
INLINE Key make_key(Rank rank, int position) { return (Key)(rank, position); }
INLINE int position_of(Key key) { return key.y; }
INLINE bool precedes(Key a, Key b) { return a.x < b.x || (a.x == b.x && a.y < b.y); }
#else
typedef ulong Key;
typedef uint Rank;
INLINE Key make_key(Rank rank, int position) { return upsample(rank, (uint)position); }
INLINE int position_of(Key key) { return (uint)key; }
INLINE Rank rank_of(Key key) { return key >> 32; }
INLINE bool precedes(Key a, Key b) { return a < b; }
#endif
#define NO_KEY ((Key)(ULONG_MAX))
#define KEYS ((global const Key *)keys)
#define TOP_BIT ((Rank)1 << (WIDE ? 63 : 31))

// From a float's bits. Both zeros rank alike, and NaN above everything.
INLINE Rank rank_of_float(Rank bits, bool is_nan) {
    return is_nan ? ~(Rank)0 : bits & TOP_BIT ? TOP_BIT - (bits ^ TOP_BIT) : TOP_BIT + bits;
}
