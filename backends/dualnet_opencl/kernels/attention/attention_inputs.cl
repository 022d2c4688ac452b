// Goes before the kernels for many queries. The first work-groups fill the cache, and the others turn the queries.

#include "reach.cl"
#include "cache.cl"

KERNEL(attention_inputs) {
    if (get_group_id(0) < n.filling) {
        fill_cache(ARGUMENTS, get_group_id(0));
        return;
    }
#if TURNED
    int batch = get_global_id(0) - n.filling * GROUP;
    if (batch >= n.features) return;
    int column = peel(&batch, n.columns), head = peel(&batch, n.heads), row = peel(&batch, n.queries_each);
    turned_store(queries_feature(ARGUMENTS, batch, head, row, column), batch, head, row, column);
#endif
}
