// The running total of one run of a line, or ONLY_LAST of it. If it CONTINUES, `earlier` has those of whole runs.
KERNEL(accumulate) {
    int outer = get_global_id(0);
    if (outer >= n.items) return;
    int inner = peel(&outer, n.inner), run = peel(&outer, n.runs);
    int first = run * n.run_length, end = first + min(n.run_length, n.length - first);
    real total = NEUTRAL;
#if CONTINUES
    if (run > 0) total = earlier_load(outer, run - 1, inner);
#endif
    for (int i = first; i < end; i++) {
        real value = input_load(outer, i, inner);
        total = COMBINE;
        if (!ONLY_LAST) output_store(total, outer, i, inner);
    }
    if (ONLY_LAST) output_store(total, outer, run, inner);
}
