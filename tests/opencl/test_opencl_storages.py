"""The image storages: their kernels, and what the images really hold."""

import numpy as np
import pyopencl as cl
import pytest

import dualnet as dn
from dualnet.options import STORAGES
from dualnet_opencl.driver import runtime
from dualnet_opencl.plan import executable
from graphs import network, random
from opencl.cases import CASES, as_a_gpu, check, dense, offered

IMAGES = STORAGES[1:]
IN_IMAGES = ["conv", "dense_odd", "dense_one_row", "depthwise_strided", "conv_narrow_groups", "max_pool", "broadcast"]


def refused(device, storage):
    """Whether the device lacks the storage, in which case asking for it must be an error that lists the others."""
    if storage in device.storages:
        return False
    with pytest.raises(dn.DualnetError, match=f"has no storage '{storage}'; it offers buffer"):
        check(CASES["max_pool"], storage=storage)
    return True


def test_every_driver_that_we_test_on_has_textures(opencl_device):
    assert {"buffer", "texture_2d", "texture_3d", "texture_array"} <= set(opencl_device.storages)


@pytest.mark.parametrize("storage", IMAGES)
def test_kernels_read_and_write_images(opencl_device, storage):
    """All storages share their kernels, so a CPU's slow compiler sees only a few in each."""
    if refused(opencl_device, storage):
        return
    runs = [(name, precision) for name in IN_IMAGES for precision in ("f32", "f16")]
    for name, precision in runs if opencl_device.type == "gpu" else runs[IMAGES.index(storage) - 1 :: 3]:
        plan = check(CASES[name], storage=storage, precision=precision)
        assert {step.storage for step in plan.steps if step.op != "copy"} == {storage}, plan


def test_other_ops_convert_and_the_plan_shows_it():
    case = CASES["max_pool"]

    def function(b, x):
        return b.pad(case.function(b, x), (0, 0, 1, 0), (0, 0, 0, 0))

    net, _ = network(function, *case.arrays, backend="opencl", storage="texture_2d")
    assert [step.kernel for step in net.explain().steps] == ["to_image", "pool", "from_image", "pad"]


def test_a_tensor_that_fits_no_image_stays_in_a_buffer(monkeypatch):
    as_a_gpu(monkeypatch, type="cpu", image_limits={"texture_2d": [8, 8]})  # the input is 14 wide, the result 8
    plan = check(CASES["max_pool"], storage="texture_2d")
    assert [step.kernel for step in plan.steps] == ["copy", "pool", "from_image"]


@pytest.mark.parametrize("storage", IMAGES)
def test_an_image_holds_slices_of_four_features_in_the_documented_places(monkeypatch, opencl_device, storage):
    if refused(opencl_device, storage):
        return
    made, create = [], executable.create_image
    monkeypatch.setattr(executable, "create_image", lambda *args: made.append((args, create(*args))) or made[-1][1])
    x = random((2, 6, 3, 5))
    net, feeds = network(lambda b, x: b.map("exp", x), x, backend="opencl", storage=storage)
    net.run(feeds)
    (((context, _, extent, _), (image, buffer)),) = made
    content, queue = np.empty((*extent[::-1], 4), np.float32), cl.CommandQueue(context)
    if buffer is None:
        cl.enqueue_copy(queue, content, image, origin=(0,) * len(extent), region=extent)
    else:
        cl.enqueue_copy(queue, content, buffer)
    expected = np.zeros_like(content)
    for (b, f, y, column), value in np.ndenumerate(np.exp(x)):
        s, across = f // 4, column * 2 + b
        place = {"image_buffer": ((s * 3 + y) * 10 + across,), "texture_2d": (y * 2 + s, across)}
        expected[*place.get(storage, (s, y, across)), f % 4] = value
    np.testing.assert_allclose(content, expected, rtol=1e-6)


def test_fully_connected_weights_reach_the_device_as_ioo4i4(monkeypatch):
    uploads, write = [], runtime.Runtime.write
    monkeypatch.setattr(
        runtime.Runtime, "write", lambda self, to, array: uploads.append(array) or write(self, to, array)
    )
    assert offered(dense((1, 7), 6), storage="texture_2d")[0] == "fully_connected"
    expected = np.zeros(2 * 8 * 4, np.float32)
    for (i, o), weight in np.ndenumerate(random((7, 6))):
        expected[(i // 4 * 8 + o) * 4 + i % 4] = weight
    assert any(np.array_equal(array.ravel(), expected) for array in uploads)
