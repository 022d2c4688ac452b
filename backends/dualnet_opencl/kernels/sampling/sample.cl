#pragma OPENCL FP_CONTRACT OFF  // which cell is the nearest follows from the definition's roundings
#define TAPS_OF(axis) (axis < AXES ? TAPS : 1)

// The cells that a point reads along one axis.
typedef struct {
    int cell[TAPS];
    place weight[TAPS];
} Taps;

INLINE place reflected(place at, int size) {
    place low = ALIGN_CORNERS ? 0 : -0.5f, period = 2 * (place)(size - ALIGN_CORNERS);
    if (!REFLECTION || period == 0) return at;
    place phase = fmod(fabs(at - low), period);
    return fmin(phase, period - phase) + low;
}

INLINE void find_taps(PARAMETERS, Taps *taps, int image, int point, int axis, int size) {
    taps->cell[0] = 0, taps->weight[0] = 1;
    if (axis >= AXES) return;
    place at = points_load(image, point, axis);
    if (NORMALISED) at = ALIGN_CORNERS ? (at + 1) / 2 * (size - 1) : ((at + 1) * size - 1) / 2;
    UNROLL for (int i = 0; i < TAPS; i++) {
        int step = TAPS == 4 ? i - 1 : i;
        place cell = TAPS == 1 ? rint(reflected(at, size)) : reflected(floor(at) + step, size);
        place d = fabs(at - floor(at) - step), weight = TAPS == 1 ? 1 : 1 - d;
        if (TAPS == 4 && (i == 1 || i == 2)) weight = (d * (CUBIC_A + 2) - (CUBIC_A + 3)) * d * d + 1;
        else if (TAPS == 4) weight = (((d - 5) * d + 8) * d - 4) * CUBIC_A;
        taps->weight[i] = ZEROS && !(cell >= 0 && cell <= size - 1) ? 0 : weight;
        taps->cell[i] = clamp(convert_int_sat(cell), 0, size - 1);
    }
}

// Four channels of one point. Neighbours take neighbouring channels or points, whichever lie closer.
KERNEL(sample) {
    int image = get_global_id(0), point, channel;
    if (image >= n.items) return;
    if (n.channels_adjacent) channel = 4 * peel(&image, n.vectors), point = peel(&image, n.length);
    else point = peel(&image, n.length), channel = 4 * peel(&image, n.vectors);
    Taps a, b, c;
    find_taps(ARGUMENTS, &a, image, point, 0, n.size0);
    find_taps(ARGUMENTS, &b, image, point, 1, n.size1);
    find_taps(ARGUMENTS, &c, image, point, 2, n.size2);
    reals total = 0;
    GPU_UNROLL for (int i = 0; i < TAPS; i++)
        GPU_UNROLL for (int j = 0; j < TAPS_OF(1); j++)
            GPU_UNROLL for (int k = 0; k < TAPS_OF(2); k++) {
                place weight = a.weight[i] * b.weight[j] * c.weight[k];
                if (weight == 0) continue;
                reals value = input_load(image, a.cell[i], b.cell[j], c.cell[k], channel);
                total = TAPS == 1 ? value : total + value * (real)weight;
            }
    finish(total, image, point, channel);
}
