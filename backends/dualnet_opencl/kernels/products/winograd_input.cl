// Transforms each 6x6 patch of each channel. Patches start four pixels apart.
// A team of n.team work-items shares a patch's channels, and finds whether it is too uneven for the transform.

#define QUARTER(v, first) (ENERGY(v, first, 1) + ENERGY(v, first + 6, 1))
#define ENERGY(v, first, step) (v[first] * v[first] + v[first + step] * v[first + step])

INLINE void transform(float *v, int step) {
    float a = v[0], b = v[step], c = v[2 * step], d = v[3 * step], e = v[4 * step], f = v[5 * step];
    v[0] = a - 1.25f * c + 0.25f * e;
    v[step] = (e - 4 * c) + (d - 4 * b);
    v[2 * step] = (e - 4 * c) - (d - 4 * b);
    v[3 * step] = (e - c) + 2 * (d - b);
    v[4 * step] = (e - c) - 2 * (d - b);
    v[5 * step] = 4 * b - 5 * d + f;
}

INLINE float rim_energy(const float *v) {
    float energy = 0;
    UNROLL for (int i = 0; i < 6; i++) energy += ENERGY(v, i, 30);
    UNROLL for (int i = 1; i < 5; i++) energy += ENERGY(v, 6 * i, 5);
    return energy;
}

KERNEL(winograd_input) {
    local float4 shared_quarters[GROUP];
    local float shared_rim[GROUP];
    int item = get_local_id(0), member = item & (n.team.size - 1), patch = divide(get_global_id(0), n.team);
    int image = patch, left = 4 * peel(&image, n.patches_across), top = 4 * peel(&image, n.patches_down);
    int channels = patch < n.patches ? n.channels : 0;  // a surplus team must still reach the barriers
    float4 quarters = 0;
    float rim = 0;
    for (int channel = member; channel < channels; channel += n.team.size) {
        float cells[36], gain = gains_load(channel);
        GPU_UNROLL for (int i = 0; i < 36; i++) {
            int y = top - n.before_y + i / 6, x = left - n.before_x + i % 6;
            cells[i] = within(y, n.height) & within(x, n.width) ? input_load(image, y, x, channel) : 0;
        }
        quarters += gain * (float4)(QUARTER(cells, 7), QUARTER(cells, 9), QUARTER(cells, 19), QUARTER(cells, 21));
        rim += gain * rim_energy(cells);
        UNROLL for (int i = 0; i < 6; i++) transform(cells + i, 6);
        UNROLL for (int i = 0; i < 6; i++) transform(cells + 6 * i, 1);
        GPU_UNROLL for (int i = 0; i < 36; i++) output_store(cells[i], i, patch, channel);
    }

    // Two rounds, since a barrier costs more than a few loads.
    shared_quarters[item] = quarters, shared_rim[item] = rim;
    sync_group();
    if (member < n.adders) {
        for (int i = n.adders; i < n.team.size; i += n.adders)
            quarters += shared_quarters[item + i], rim += shared_rim[item + i];
        shared_quarters[item] = quarters, shared_rim[item] = rim;
    }
    sync_group();
    if (member == 0 && patch < n.patches) {
        for (int i = 1; i < n.adders; i++) quarters += shared_quarters[item + i], rim += shared_rim[item + i];
        float total = rim + (quarters.x + quarters.y) + (quarters.z + quarters.w), weakest = quarters.x;
        bool outputs_right = left + 2 < n.out_width, outputs_below = top + 2 < n.out_height;
        if (outputs_right) weakest = fmin(weakest, quarters.y);
        if (outputs_below) weakest = fmin(weakest, quarters.z);
        if (outputs_right && outputs_below) weakest = fmin(weakest, quarters.w);
        uneven_store(!(total < n.most_energy_ratio * (weakest + FLT_MIN)), patch);
    }
}
