// Makes one pixel of each row of each window: its taps' channels, filled up to whole chunks for the tensor cores.
KERNEL(window_rows) {
    int image = get_global_id(0);
    if (image >= n.items) return;
    int term = 4 * peel(&image, n.vectors), x = peel(&image, n.out_width), y = peel(&image, n.lines);
    uchar codes[4];
    UNROLL for (int lane = 0; lane < 4; lane++) {
        int tap = term + lane, channel = peel(&tap, n.channels);
        int column = x * n.stride_x - n.before_x + tap * n.dilation_x;
        codes[lane] = tap < n.window_x && within(column, n.width) ? input_load(image, y, column, channel) : *zero;
    }
    output_store((uchar4)(codes[0], codes[1], codes[2], codes[3]), image, y, x, term);
}
