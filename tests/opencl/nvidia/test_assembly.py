"""Every variant with inline PTX must assemble, with its values in registers."""

import re

import numpy as np
import pytest

from decoders.attention_cases import GROWING
from decoders.attention_cases import case as attention_case
from dualnet.ir.layout import pack_bits
from dualnet.ops.binary import BinaryConv, BinaryConvToBits
from dualnet.ops.integer import IntegerConv
from dualnet_opencl.codegen import sources
from dualnet_opencl.device import devices, hopper
from dualnet_opencl.driver.programs import Program, Programs
from dualnet_opencl.kernels.products.tensor_cores import tiles_of
from graphs import network, random
from opencl.cases import CASES, HOPPER, Case, conv, window
from opencl.nvidia.assembler import GENERATIONS, assemble, to_ptx
from ops.block_cases import Matrix
from passes.merged_steps import gated_row, inverted_residual, norm_before_a_layer, shifted_windows, squeeze_and_excite

pytestmark = pytest.mark.simulated


def of_bytes(dtype):
    constants = random((16, 32, 3, 3), np.int8), dtype(3), np.int8(0)
    op = IntegerConv(window(3, pad=1))
    return Case(lambda b, x: b.add(op, x, *map(b.constant, constants)), [random((1, 32, 5, 5), dtype)])


def of_bits(depth, planes=0, pad_value=0):
    op = BinaryConv(window(3, pad=1), depth, 1, pad_value, 1)
    constants = [pack_bits(random((64, depth, 3, 3), np.bool_), 1)]
    if planes:
        op, constants = BinaryConvToBits(op), [*constants, random((planes, 64), np.int32)]
    words = pack_bits(random((1, depth, 5, 5), np.bool_), 1)
    return Case(lambda b, x: b.add(op, x, *map(b.constant, constants)), [words])


def in_blocks(bits, rows):
    return Case(Matrix(bits, depth=128, zeros="uint8").times, [random((rows, 128), np.float16)])


def attending(depth, queries=70, **features):
    case = attention_case(queries, sizes=(depth, depth), dtype="e", **features)
    return Case(case.build, case.x.given())


TILES = tiles_of(HOPPER)
VARIANTS = [
    *((tile.name("conv", 1), CASES["conv"]) for tile in TILES),
    *((tile.name("conv_int8", 1), of_bytes((np.uint8, np.int8)[index % 2])) for index, tile in enumerate(TILES)),
    *((tile.name("conv_banded", 1), conv((1, 64, 5, 5), 64, window(3), 16)) for tile in TILES if tile.n == 32),
    ("conv_wgmma3_64x64x64_t128", CASES["conv_stem"]),
    ("conv_mma_32x32x64_t128", conv((1, 58, 5, 5), 58, window(1))),
    ("conv_mma_32x32x64_t128", conv((1, 116, 5, 5), 116, window(1))),
    ("conv_wgmma3_64x64x64_t128", Case(*norm_before_a_layer(64)[:2])),
    ("conv_mma_32x32x64_t128", Case(*squeeze_and_excite((3, 64, 7, 7), 8)[:2])),
    ("matmul_wgmma3_64x64x64_t128", Case(*shifted_windows(64)[:2])),
    ("excitation", Case(*squeeze_and_excite((3, 64, 7, 7), 8)[:2])),
    ("expand_depthwise", Case(*inverted_residual((3, 32, 9, 9), 64, (5, 5), 2, 2)[:2])),
    ("attention_mma_64x32", attending(128, mask=(70, 70))),
    ("attention_mma_64x64", attending(64, mask=(70, 70))),
    ("attention_mma_112x64", attending(64, ahead=0)),
    ("attention_few", attending(64, 1, past=70, angles=(1, 32), **GROWING)),
    ("binary_mma_16x64", of_bits(32)),
    ("binary_mma_32x64", of_bits(256)),
    ("binary_wgmma_192x64", of_bits(64, planes=1, pad_value=-1)),
    ("binary_wgmma_192x64", of_bits(96, planes=2)),
    ("binary_wgmma_192x128", of_bits(512, planes=1, pad_value=-1)),
    ("binary_wgmma_192x128", of_bits(128, planes=2)),
    ("binary_wgmma_256x64", of_bits(128)),
    ("binary_wgmma_256x64", of_bits(256)),
    ("blocks_4bit_row_mma", in_blocks(4, 1)),
    ("blocks_8bit_row_mma", in_blocks(8, 1)),
    ("blocks_4bit_mma_16x32_split8", in_blocks(4, 9)),
    ("blocks_8bit_mma_16x32_split16", in_blocks(8, 9)),
    ("blocks_8bit_mma_32x32_split8", in_blocks(8, 9)),
    ("blocks_4bit_mma_32x64_split4", in_blocks(4, 9)),
    ("", Case(*gated_row(2048, 32)[:2])),
    ("", Case(*gated_row(2048, 32, 4)[:2])),
    ("normalize_warp", CASES["layer_norm"]),
    ("map", CASES["gelu"]),
    ("map", CASES["swish"]),
]


def launch_of(kernel, case):
    """The one with the most inline PTX that a plan for Hopper would build. It chooses if no kernel is named."""
    launches = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "target_of", lambda found, storage: HOPPER)
        patch.setattr(Programs, "get", lambda _, wanted: launches.extend(wanted) or [Program(None, 1024)] * len(wanted))
        forced = {"node": kernel} if kernel else {}
        net, feeds = network(case.function, *case.arrays, backend="opencl", precision="f16", kernels=forced)
        with net:
            assert set(forced.values()) <= {step.kernel for step in net.explain(feeds).steps}
    launches = [launch for launch in launches if launch.name == kernel] or launches
    return max(launches, key=lambda launch: len(re.findall(r"\basm\b|\bquick_", "".join(launch.source()))))


@pytest.mark.parametrize("index", range(len(VARIANTS)), ids=[kernel or "gated" for kernel, _ in VARIANTS])
def test_every_variant_assembles(index):
    """To save time, those that are not for Hopper alone take two generations each, in turn."""
    launch = launch_of(*VARIANTS[index])
    ptx = to_ptx("".join(launch.source()))
    for generation in ["sm_90a"] if hopper.MARK in ptx else GENERATIONS[index % 3 :: 3]:
        assemble(ptx, generation, launch)


def test_no_kernel_with_inline_ptx_is_left_out():
    texts = {name: sources.read(name) for name in sources._TEXTS}
    with_ptx = {name for name, text in texts.items() if f"KERNEL({name})" in text and re.search(r"\basm\b", text)}
    assert with_ptx <= {launch_of(*variant).name for variant in VARIANTS}


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [("m16n8k16.row.col", "m16n8k16.col.row", "error"), ("", "", r"[1-9]\d+ bytes spill")],
    ids=["a layout that mma lacks", "too few registers"],
)
def test_a_planted_fault_is_found(right, wrong, complaint):
    launch = launch_of("conv_mma_64x64x64_t128", CASES["conv"])
    launch.registers = 0 if wrong else 32
    with pytest.raises(AssertionError, match=complaint):
        assemble(to_ptx("".join(launch.source()).replace(right, wrong)), "sm_80", launch)


@pytest.mark.parametrize(("group", "registers", "groups"), [(256, 64, 4), (128, 128, 4), (1024, 128, 1)])
def test_a_budget_of_registers_becomes_a_count_of_groups(group, registers, groups):
    ptx = b".entry k()\n.reqntid %d, 1, 1\n{ret;}" % group
    assert hopper.allow_registers(ptx, 0) == ptx
    assert hopper.allow_registers(ptx, registers) == ptx.replace(b"{", b".minnctapersm %d\n{" % groups)
