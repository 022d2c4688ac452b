#include "keys.cl"

// Merges n.ways sorted runs into one: a key's place is the number of keys before it in each, found by bisection.
// Of two fillers, the earlier run's goes first. Runs that a line's last merge lacks count as all fillers.
KERNEL(merge_runs) {
    int line = get_global_id(0), length = n.length.size;
    if (line >= n.items) return;
    int place = peel(&line, n.length), own = peel(&line, n.ways), merge = peel(&line, n.merges);
    int ways = min(n.ways.size, n.runs - merge * n.ways.size);
    global const Key *runs = KEYS + (line * n.runs + merge * n.ways.size) * length;
    Key key = own < ways ? runs[own * length + place] : NO_KEY;
    if (own >= ways) place += own * length, ways = 0;
    for (int other = 0; other < ways && place < n.merged_length; other++) {
        int low = 0, high = other == own ? 0 : length;
        while (low < high) {
            int middle = low + (high - low) / 2;
            Key rival = runs[other * length + middle];
            if (other < own ? !precedes(key, rival) : precedes(rival, key)) low = middle + 1;
            else high = middle;
        }
        place += low;
    }
    if (place < n.merged_length) ((global Key *)merged)[(line * n.merges.size + merge) * n.merged_length + place] = key;
}
