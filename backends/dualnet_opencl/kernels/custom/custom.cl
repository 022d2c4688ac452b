// `custom.py` defines `element`, around the user's body, and the macro that calls it.
KERNEL(custom) {
    int i = get_global_id(0);
    if (i < n.items) CALL_ELEMENT(i);
}
