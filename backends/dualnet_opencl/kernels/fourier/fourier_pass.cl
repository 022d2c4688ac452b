INLINE reals term_at(PARAMETERS, int outer, int i, int inner) {
    reals value = (reals)(input_load(outer, i, inner, 0), PARTS == 2 ? input_load(outer, i, inner, 1) : 0);
#if WINDOWED
    value *= (real)window_load(i);
#endif
    return value;
}

// Joins n.radix transforms of length n.done into one. A work-item sums one bin of it.
KERNEL(fourier_pass) {
    int outer = get_global_id(0);
    if (outer >= n.items) return;
    int bin = peel(&outer, n.bins), inner = peel(&outer, n.inner);
    int joined = bin, k = peel(&joined, n.done), q = peel(&joined, n.radix);
    int first = joined * n.done.size + k, turn = (q * n.done.size + k) * n.turn;
    reals total = term_at(ARGUMENTS, outer, first, inner);
    for (int r = 1, angle = turn; r < n.radix.size; r++) {
        reals term = term_at(ARGUMENTS, outer, first + r * n.apart, inner), root = ((global const reals *)roots)[angle];
        total += term * root.x + (reals)(-term.y, term.x) * (n.inverse ? -root.y : root.y);
        angle += angle < n.length - turn ? turn : turn - n.length;
    }
    // A rounding error in these imaginary parts would turn a phase of pi into -pi.
    if (n.has_real_bins && (bin == 0 || bin == n.length - bin)) total.y = 0;
    output_store(total.x / n.divisor, outer, bin, inner, 0);
    output_store(total.y / n.divisor, outer, bin, inner, 1);
}
