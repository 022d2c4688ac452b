"""Lets the tensor-core kernel run on any OpenCL device, with its warp instructions acted out in local memory."""

from dualnet_opencl.codegen import sources
from dualnet_opencl.device.target import Target

WARP = """
INLINE uint shift_in_sign(uint bits, int value) { return mad24(bits, 2u, (uint)(value < 0)); }

INLINE uint shuffled(local uint *exchange, uint value, int lane) {
    sync_group();
    exchange[get_local_id(0)] = value;
    sync_group();
    return exchange[get_local_id(0) / 32 * 32 + lane];
}

__attribute__((noinline)) int4 multiplied(local uint *exchange, int4 counts, uint2 upper, uint2 lower, uint2 column) {
    local uint *warp = exchange + get_local_id(0) / 32 * 32 * 6;
    int lane = get_local_id(0) % 32;
    sync_group();
    vstore2(upper, lane, warp), vstore2(lower, 32 + lane, warp), vstore2(column, 64 + lane, warp);
    sync_group();
    for (int k = 0; k < 8; k++) {
        uint2 rows = (uint2)(warp[lane / 4 * 8 + k], warp[64 + lane / 4 * 8 + k]);
        uint2 columns = (uint2)(warp[128 + lane % 4 * 16 + k], warp[136 + lane % 4 * 16 + k]);
        counts += as_int4(popcount(rows.xxyy & columns.xyxy));
    }
    return counts;
}

#define from_lane(value, lane) shuffled(exchange, value, lane)
#define count_common(counts, upper, lower, column) multiplied(exchange, counts, upper, lower, column)
"""


def install(monkeypatch):
    read, start = sources.read, "KERNEL(binary_mma) {"
    kernel = read("binary_mma").replace(read("binary_warp"), WARP)
    kernel = kernel.replace(start, f"{start} local uint exchange[6 * GROUP];")
    kernel = kernel.replace('_Pragma("unroll 9")', '_Pragma("unroll 1")')  # each barrier costs compile time
    monkeypatch.setattr(sources, "read", lambda name: kernel if name == "binary_mma" else read(name))
    monkeypatch.setattr(Target, "tensor_cores", True)
