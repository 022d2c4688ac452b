// In front of every kernel. `launch.py` defines GROUP, GPU and PTX before this, and the kernel's arguments after it.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#ifdef cl_khr_3d_image_writes
#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#if GPU
#define GPU_UNROLL UNROLL
#else
#define GPU_UNROLL _Pragma("unroll 1")  // what would cost a CPU's compiler seconds, and gain it nothing
#endif
#define KERNEL(name) kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void name(KERNEL_PARAMETERS)
#define sync_group() barrier(CLK_LOCAL_MEM_FENCE)
#define fail() atomic_min(failure, n.step)

// GPUs have no integer division, so the host sends each divisor with its reciprocal.
typedef struct {
    int size;
    uint multiplier;
    int shift;
} Divisor;

// For i >= 0.
INLINE int divide(int i, Divisor by) { return (mul_hi((uint)i, by.multiplier) + i) >> by.shift; }

// Takes the fastest coordinate off a flat index.
INLINE int peel(int *index, Divisor by) {
    int whole = *index;
    *index = divide(whole, by);
    return whole - *index * by.size;
}

INLINE bool within(int i, int size) { return (uint)i < (uint)size; }

// Halves are only stored, which needs no extension. Vectors of them must be aligned.
INLINE float load_half(global const half *from) { return vload_half(0, from); }
INLINE void store_half(float value, global half *to) { vstore_half_rte(value, 0, to); }

#if PTX >= 80
// Spelled out, so that a vector moves in one instruction.
INLINE float2 unpack_halves(uint pair) {
    float low, high;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(low), "=f"(high)
        : "r"(pair));
    return (float2)(low, high);
}
INLINE uint pack_halves(float2 value) {
    uint pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(value.y), "f"(value.x));
    return pair;
}
INLINE float2 load_half2(global const half *from) { return unpack_halves(*(global const uint *)from); }
INLINE float4 load_half4(global const half *from) {
    uint2 bits = *(global const uint2 *)from;
    return (float4)(unpack_halves(bits.x), unpack_halves(bits.y));
}
INLINE float8 load_half8(global const half *from) {
    uint4 bits = *(global const uint4 *)from;
    return (float8)(unpack_halves(bits.x), unpack_halves(bits.y), unpack_halves(bits.z), unpack_halves(bits.w));
}
INLINE void store_half2(float2 v, global half *to) { *(global uint *)to = pack_halves(v); }
INLINE void store_half4(float4 v, global half *to) {
    *(global uint2 *)to = (uint2)(pack_halves(v.lo), pack_halves(v.hi));
}
INLINE void store_half8(float8 v, global half *to) {
    *(global uint4 *)to = (uint4)(pack_halves(v.s01), pack_halves(v.s23), pack_halves(v.s45), pack_halves(v.s67));
}
INLINE float round_half_float(float value) { return unpack_halves(pack_halves((float2)(value))).x; }
#else
INLINE float2 load_half2(global const half *from) { return vloada_half2(0, from); }
INLINE float4 load_half4(global const half *from) { return vloada_half4(0, from); }
INLINE float8 load_half8(global const half *from) { return vloada_half8(0, from); }
INLINE void store_half2(float2 value, global half *to) { vstorea_half2_rte(value, 0, to); }
INLINE void store_half4(float4 value, global half *to) { vstorea_half4_rte(value, 0, to); }
INLINE void store_half8(float8 value, global half *to) { vstorea_half8_rte(value, 0, to); }
INLINE float round_half_float(float value) {
    ushort bits;
    vstore_half_rte(value, 0, (private half *)&bits);
    return vload_half(0, (private const half *)&bits);
}
#endif

INLINE float4 round_half_float4(float4 v) {
    return (float4)(round_half_float(v.x), round_half_float(v.y), round_half_float(v.z), round_half_float(v.w));
}

// Unlike fmax and fmin, these keep a NaN on either side. The macros take vectors too.
#define GREATEST(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define LEAST(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#if PTX >= 80
INLINE float greatest_float(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
INLINE float least_float(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
INLINE float quick_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
// log2(erfc(x)) / x is fitted on [0, 4] and falls on from there. The absolute error is below 1e-6.
INLINE float quick_erf(float x) {
    float t = fabs(x);
    float power = (((-0.0029441696f * t + 0.029590082f) * t - 0.14866567f) * t - 0.91850935f) * t - 1.627889f;
    return copysign(1 - quick_exp2(power * t), x);
}
#else
INLINE float greatest_float(float a, float b) { return GREATEST(a, b); }
INLINE float least_float(float a, float b) { return LEAST(a, b); }
#endif

// A product that no compiler merges into a sum, so that quantised layers give the CPU's very bits.
INLINE float rounded_product_float(float a, float b) {
#if PTX
    asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
#pragma OPENCL FP_CONTRACT OFF
    return a * b;
#endif
}

// rint(steps) + zero, saturated, with no slow conversions: beside 1.5 * 2^23 a float's last bits count whole numbers.
INLINE uchar nearest_byte(float steps, uchar zero) {
    return as_uint(fmin(fmax(steps, -(float)zero), 255 - (float)zero) + 0x1.8p23f) + zero;
}

#ifdef cl_khr_fp64
INLINE double greatest_double(double a, double b) { return GREATEST(a, b); }
INLINE double least_double(double a, double b) { return LEAST(a, b); }
INLINE double rounded_product_double(double a, double b) {
#if PTX
    ulong bits = as_ulong(a);
    asm("mul.rn.f64 %0, %0, %1;" : "+l"(bits) : "l"(as_ulong(b)));
    return as_double(bits);
#else
#pragma OPENCL FP_CONTRACT OFF
    return a * b;
#endif
}
INLINE double round_half_double(double value) {
    ushort bits;
    vstore_half_rte(value, 0, (private half *)&bits);
    return vload_half(0, (private const half *)&bits);
}
#endif

// An element of an image is addressed by one number, whose bit fields are its coordinates.
INLINE int2 plane_coordinates(int at, int row_shift) { return (int2)(at & ((1 << row_shift) - 1), at >> row_shift); }
INLINE int4 volume_coordinates(int at, int row_shift, int layer_shift) {
    return (int4)(plane_coordinates(at & ((1 << layer_shift) - 1), row_shift), at >> layer_shift, 0);
}
INLINE float lane_of(float4 v, int lane) { return lane == 0 ? v.x : lane == 1 ? v.y : lane == 2 ? v.z : v.w; }
INLINE float4 first_lanes(float4 v, int count) { return select((float4)(0), v, (int4)(0, 1, 2, 3) < count); }
