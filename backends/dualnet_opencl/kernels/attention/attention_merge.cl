// Merges what attention_few left of each part of the keys: its largest score, its sum of powers, and its weighted sums.

#include "reach.cl"

KERNEL(attention_merge) {
    int result = get_global_id(0);
    if (result >= n.items) return;
    int column = 4 * peel(&result, n.columns), batch = result;
    int row = peel(&batch, n.queries_each), head = peel(&batch, n.heads);
    float highest = -INFINITY, whole = 0;
    float4 sum = 0;
    for (int part = 0; part < n.parts; part++) highest = fmax(highest, summaries_load(result, part, 0).x);
    for (int part = 0; part < n.parts; part++) {
        float4 powers = summaries_load(result, part, 0);
        float fading = exp(powers.x - reference(highest));
        whole += fading * powers.y;
        sum += fading * summaries_load(result, part, 4 + column);
    }
    finish(is_blank(n, whole) ? 0 : sum / whole, batch, head, row, column);
}
