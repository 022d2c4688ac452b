"""Looks at the OpenCL drivers from a process of its own, since a broken driver takes its process with it.

`list` reports a JSON line for each device. `try PLATFORM DEVICE STORAGE...` runs a kernel with a known answer on each
storage, and reports a line for each. Among the storages may be `WARPGROUPS`, for Hopper's instructions.
Listing imports nothing of dualnet, so that it is quick.
"""

from __future__ import annotations

import contextlib
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TextIO

MARK = "dualnet-probe "
"""Starts each line of ours. Drivers print too."""

WARPGROUPS = "warpgroups"

_IMAGES = {  # the kernel's type, the extent, and the coordinates of element i
    "image_buffer": ("image1d_buffer_t", (8,), "i"),
    "texture_2d": ("image2d_t", (4, 2), "(int2)(i % 4, i / 4)"),
    "texture_3d": ("image3d_t", (2, 2, 2), "(int4)(i % 2, i / 2 % 2, i / 4, 0)"),
    "texture_array": ("image2d_array_t", (2, 2, 2), "(int4)(i % 2, i / 2 % 2, i / 4, 0)"),
}
_ON_BUFFER = "kernel void fill(global float4 *out) { int i = get_global_id(0); out[i] = (float4)(0, 1, 2, 3) + 4 * i; }"
_ON_IMAGE = """
#ifdef cl_khr_3d_image_writes
#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
#endif
kernel void fill(write_only {0} image) {{
    int i = get_global_id(0);
    write_imagef(image, {1}, (float4)(0, 1, 2, 3) + 4 * i);
}}
kernel void fetch(read_only {0} image, global float4 *out) {{
    int i = get_global_id(0);
    out[i] = read_imagef(image, {1});
}}
"""
_ON_HOPPER = r"""
kernel void fill(global float *out) {
    if (get_global_id(0) > 0) return;
    uint first = 1;
    asm volatile("MARK.shared .align 4 .b8 room[200000]; st.volatile.shared.u32 [room+199996], 0;\n"
                 "MARKld.volatile.shared.u32 %0, [room+199996];\n" : "+r"(first));
    for (int i = 0; i < 32; i++) out[i] = first + i;
}
"""


def create_image(context: Any, storage: str, extent: tuple[int, ...], item_bytes: int) -> tuple[Any, Any]:
    """An image whose elements are four floats or halves, and the buffer that must outlive it, if it lies in one."""
    import pyopencl as cl

    flags = cl.mem_flags.READ_WRITE
    channel = cl.channel_type.FLOAT if item_bytes == 4 else cl.channel_type.HALF_FLOAT
    buffer = cl.Buffer(context, flags, extent[0] * 4 * item_bytes) if storage == "image_buffer" else None
    kind = cl.ImageFormat(cl.channel_order.RGBA, channel)
    return cl.create_image(context, flags, kind, extent, is_array=storage == "texture_array", buffer=buffer), buffer


def _describe(device: Any) -> dict[str, Any]:
    import pyopencl as cl

    extensions = device.extensions.split()
    limits = {}
    if device.image_support:
        plane = [device.image2d_max_width, device.image2d_max_height]
        limits = {
            "image_buffer": [device.image_max_buffer_size],
            "texture_2d": plane,
            "texture_3d": [device.image3d_max_width, device.image3d_max_height, device.image3d_max_depth],
            "texture_array": [*plane, device.image_max_array_size],
        }
    nvidia = "cl_nv_device_attribute_query" in extensions and "NVIDIA" in device.platform.vendor
    kinds = {"cpu": cl.device_type.CPU, "gpu": cl.device_type.GPU}  # a simulator claims both
    return {
        "type": next((kind for kind, bit in kinds.items() if device.type & bit), "accelerator"),
        "compute_units": device.max_compute_units,
        "max_group": min(device.max_work_group_size, device.max_work_item_sizes[0]),
        "local_bytes": device.local_mem_size,
        "memory_bytes": device.global_mem_size,
        "max_buffer_bytes": device.max_mem_alloc_size,
        "max_parameter_bytes": device.max_parameter_size,
        "integrated": bool(device.host_unified_memory),
        "doubles": "cl_khr_fp64" in extensions,
        "exact_division": bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        "image_limits": limits,
        "ptx": 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv if nvidia else 0,
    }


def _list_devices(report: Callable[..., None]) -> None:
    import pyopencl as cl

    platforms = []
    with contextlib.suppress(cl.Error):  # the loader reports "no driver" as an error
        platforms = cl.get_platforms()
    for number, platform in enumerate(platforms):
        if platform in platforms[:number]:  # a driver can be registered twice
            continue
        try:
            devices = platform.get_devices()
            for index, device in enumerate(devices):
                driver = f"{platform.name.strip()} {device.driver_version.strip()}"
                report(place=[number, index], name=device.name.strip(), driver=driver, target=_describe(device))
            if not devices:
                hint = "; check that its cache folder is writable, or set POCL_CACHE_DIR" * ("PoCL" in platform.version)
                report(driver=platform.name, problem=f"the driver has no device{hint}")
        except cl.Error as error:
            report(driver=platform.name, problem=f"the driver cannot list its devices: {error}")


def _known_answer(device: Any, storage: str) -> str | None:
    import numpy as np
    import pyopencl as cl

    context = cl.Context([device])
    queue, answer = cl.CommandQueue(context), np.zeros(32, np.float32)
    out = cl.Buffer(context, cl.mem_flags.READ_WRITE, answer.nbytes)
    source: Any = _ON_BUFFER
    rounds = [{"fill": [out]}]
    if storage == WARPGROUPS:
        from dualnet_opencl.device import hopper

        source = cl.Program(context, _ON_HOPPER.replace("MARK", hopper.MARK)).build().binaries[0]
        source = [hopper.activate(source)]
    elif storage != "buffer":
        kind, extent, coordinates = _IMAGES[storage]
        images = [create_image(context, storage, extent, item_bytes) for item_bytes in (4, 2)]
        source = _ON_IMAGE.format(kind, coordinates)
        rounds = [{"fill": [image], "fetch": [image, out]} for image, _ in images]
    program = (cl.Program(context, [device], source) if storage == WARPGROUPS else cl.Program(context, source)).build()
    for calls in rounds:
        cl.enqueue_copy(queue, out, np.zeros_like(answer))
        for name, arguments in calls.items():
            kernel = cl.Kernel(program, name)
            for index, argument in enumerate(arguments):
                kernel.set_arg(index, argument)
            cl.enqueue_nd_range_kernel(queue, kernel, (8,), (1,)).wait()
        cl.enqueue_copy(queue, answer, out)
        if not np.array_equal(answer, np.arange(32)):
            return "a test kernel gave a wrong answer"
    return None


def _try_storages(report: Callable[..., None], platform: int, index: int, storages: list[str]) -> None:
    import pyopencl as cl

    device = cl.get_platforms()[platform].get_devices()[index]
    for storage in storages:
        try:
            report(storage=storage, problem=_known_answer(device, storage))
        except cl.Error as error:
            report(storage=storage, problem=f"a test kernel failed: {' '.join(str(error).split())[:300]}")


def answer(arguments: Sequence[str], output: TextIO) -> None:
    def report(**fields: Any) -> None:
        print("\n" + MARK + json.dumps(fields), file=output, flush=True)

    with warnings.catch_warnings(action="ignore"):
        if arguments[0] == "list":
            _list_devices(report)
        else:
            _try_storages(report, int(arguments[1]), int(arguments[2]), list(arguments[3:]))


def leave_no_core_file() -> None:
    """A crash is an answer here."""
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


if __name__ == "__main__":
    leave_no_core_file()
    answer(sys.argv[1:], sys.stdout)
