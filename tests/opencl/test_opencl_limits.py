"""Devices and kernels that allow less than ours, and kernels that fail."""

from functools import partial, reduce

import pytest

import dualnet as dn
from dualnet.errors import BackendError
from dualnet.ops.matmul import MatMul
from dualnet_opencl.driver import native, programs
from dualnet_opencl.plan import executable
from graphs import random
from opencl.cases import Case, as_a_gpu, check

PRODUCT = Case(lambda b, x: b.add(MatMul(), x, b.constant(random((2048, 32)))), [random((32, 2048))])


@pytest.fixture
def launches(monkeypatch):
    """Those that plans were built with."""
    made, build_steps = [], executable.build_steps

    def recording(*arguments):
        steps = build_steps(*arguments)
        made.extend(launch for built in steps for launch, _ in built)
        return steps

    monkeypatch.setattr(executable, "build_steps", recording)
    return made


def test_a_kernel_whose_registers_allow_only_small_groups(monkeypatch, launches):
    as_a_gpu(monkeypatch, ptx=0)
    check(PRODUCT)
    assert max(launch.group_size for launch in launches) > 32
    launches.clear()
    get = programs.Programs.get
    monkeypatch.setattr(programs.Programs, "get", lambda *given: [x._replace(max_group=32) for x in get(*given)])
    check(PRODUCT)
    assert max(launch.group_size for launch in launches) <= 32


def test_temporaries_respect_the_largest_allocation(monkeypatch, launches):
    def largest():
        return max(view.buffer.nbytes for launch in launches for view in launch.views)

    case = Case(lambda b, x: b.add(MatMul(), x, b.constant(random((1024, 256)))), [random((256, 1024))])
    as_a_gpu(monkeypatch, compute_units=1024)
    check(case)
    assert largest() > 1 << 20
    launches.clear()
    as_a_gpu(monkeypatch, max_buffer_bytes=1 << 20, compute_units=1024)
    check(case)
    assert largest() <= 1 << 20


def test_arguments_respect_the_parameter_size(monkeypatch, launches):
    """A sum of many operands, each of which has strides of its own."""
    shapes = [tuple(1 + (number >> axis & 1) for axis in range(6)) for number in range(24, 64)]
    case = Case(lambda b, *operands: reduce(partial(b.map, "add"), operands), list(map(random, shapes)))
    as_a_gpu(monkeypatch, max_parameter_bytes=1024)
    check(case)
    assert 256 < max(launch.parameter_bytes for launch in launches) <= 1024
    as_a_gpu(monkeypatch, max_parameter_bytes=256)
    with pytest.raises(dn.DualnetError, match="take more than 256 bytes"):
        check(case)


def test_a_kernel_that_does_not_build_gives_way(monkeypatch):
    first, get = check(PRODUCT).steps[0].kernel, programs.Programs.get
    failures = [BackendError("it does not build")]

    def failing_once(self, launches):
        built = get(self, launches)
        return [failures.pop(), *built[1:]] if failures and built else built

    monkeypatch.setattr(programs.Programs, "get", failing_once)
    assert check(PRODUCT).steps[0].kernel != first
    failures.append(BackendError("it does not build"))
    with pytest.raises(dn.DualnetError, match="it does not build"):
        check(PRODUCT, first)  # but not one that was asked for


@pytest.mark.parametrize("crosscheck", ["off", "always"])
def test_a_kernel_that_does_not_launch_gives_way(monkeypatch, crosscheck):
    first, enqueue = check(PRODUCT).steps[0].kernel, native.LaunchTable.enqueue
    failures = [BackendError("out of resources")]

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return enqueue(*arguments)

    monkeypatch.setattr(native.LaunchTable, "enqueue", failing_once)
    assert check(PRODUCT, crosscheck=crosscheck).steps[0].kernel != first
