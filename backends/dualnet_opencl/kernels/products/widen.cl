// Copies an image into a larger one of zeros.
KERNEL(widen) {
    int image = get_global_id(0);
    if (image >= n.items) return;
    int channel = 4 * peel(&image, n.vectors), group = peel(&image, n.groups);
    int x = peel(&image, n.out_width), y = peel(&image, n.out_height);
    bool inside = within(y - n.before_y, n.height) && within(x - n.before_x, n.width) && channel < n.channels;
    float4 value = inside ? input_load(image, y - n.before_y, x - n.before_x, group, channel) : 0;
    output_store(value, image, y, x, group, channel);
}
