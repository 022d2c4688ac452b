// What all attention kernels share: which keys a query reaches, and how products become weights.

#define CLIPPED(number) ((int)clamp(number, (long)-UNLIMITED, (long)UNLIMITED))

typedef struct {
    int first;   // the position of a sequence's first query
    int length;  // how many of its keys are valid
    int place;   // where its new rows go in the cache, or -1 if they have no place
} Span;

INLINE Span span_of(PARAMETERS, int batch) {
#if SPANNED
    int first = CLIPPED(spans_load(batch, 0)), length = min(CLIPPED(spans_load(batch, 1)), n.count);
    bool fits = first >= 0 && first <= n.count - n.fresh;
    Span span = {first, !CACHED ? length : fits ? min(length, first + n.fresh) : 0, fits ? first : -1};
#else
    Span span = {n.count - n.rows, n.count, n.count - n.fresh};
#endif
    return span;
}

// The keys from .x up to .y are what the queries from `row` up to `stop_row` reach between them.
INLINE int2 reach_of(Sizes n, Span span, int row, int stop_row) {
#if LIMITED
    return (int2)(max(span.first + row - n.behind, 0), min(span.first + stop_row + n.ahead, span.length));
#else
    return (int2)(0, n.count);
#endif
}

INLINE bool reaches(int2 reach, int key) { return (!LIMITED | (key >= reach.x)) & (key < reach.y); }

#if CAPPED
#define SCALED(products) (tanh((products) * n.scale / n.cap) * n.cap)
#else
#define SCALED(products) ((products) * n.scale)
#endif

// What scores are measured from. While all are masked it is 0, which keeps their weights 0 rather than NaN.
INLINE float reference(float top) { return top == -INFINITY ? 0 : top; }

// Whether a row with this sum of powers gives zeros instead of NaN.
INLINE bool is_blank(Sizes n, float total) { return n.zero_masked_rows ? !(total > 0) : n.zero_unseeing_rows && total == 0; }
