"""Each kind of file that users hand us: sound examples, how to damage them, and what reading one means."""

import copy
import math
import struct
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import dualnet as dn
from dualnet.backend import discovery
from dualnet.planning import tuning
from dualnet.reference import Reference
from dualnet.support.locks import cached_property
from fuzzing import mutations, onnx_seeds
from graphs import random

LIMITS = dn.Limits(memory=4 << 20, iterations=50, nodes=2000)
_MOST_FED_ELEMENTS = 1 << 16


def _feeds(net, sound):
    """The sound file's own feeds, wherever they still suit."""
    feeds = {}
    for name, port in net.inputs.items():
        shape = tuple(size if isinstance(size, int) else 2 for size in port.shape or ())
        if name in sound and sound[name].dtype == port.dtype and port.shape in (None, sound[name].shape):
            feeds[name] = sound[name]
        elif math.prod(max(size, 1) for size in shape) <= _MOST_FED_ELEMENTS and min(shape, default=0) >= 0:
            feeds[name] = random(shape, port.dtype or np.float32)
    return feeds


def _run_model(content, sound_feeds, backends):
    for backend in backends:
        with dn.load(content, backend=backend, threads=1, crosscheck="off", limits=LIMITS) as net:
            net.run(_feeds(net, sound_feeds))


class Onnx:
    suffix = ".onnx"

    @cached_property
    def seeds(self):
        return list(onnx_seeds.models())

    def sound(self, seed):
        return seed.SerializeToString()

    def bend(self, seed, rng):
        return mutations.of_message(seed, rng).SerializeToString()

    def read(self, content, seed, backends):
        _run_model(content, {"x": random((1, 4, 6, 6))}, backends)


class Tflite:
    suffix = ".tflite"

    @cached_property
    def seeds(self):
        from frontends.tflite import (
            cases,
            test_control_flow,
            test_larq,
            test_mediapipe,
            test_operators,
            test_state,
            test_weights,
        )

        whole = [
            test_operators.image_network(),
            test_control_flow.branching(),
            test_control_flow.composite(),
            test_control_flow.loop(test_control_flow.counted),
            test_control_flow.loop(test_control_flow.until_large),
            test_state.streaming(),
            test_larq.chain()[0],
            test_mediapipe.pool_and_unpool(),
            test_mediapipe.transform_tensor(),
            test_mediapipe.transposed(test_mediapipe.SAME, 2, (4, 6), (8, 12)),
            test_mediapipe.turned_rectangle()[0],
            *(test_weights.sparse_file(*arguments) for arguments in test_weights.SPARSE.values()),
        ]
        return [*cases.PLAIN.values(), *cases.QUANTIZED.values(), *whole * 4]

    def sound(self, seed):
        return seed.content()

    def bend(self, seed, rng):
        def operands(model):
            """What reaches a lowering: options, constants and shapes."""
            graphs = model.subgraphs
            options = [operator.builtinOptions for graph in graphs for operator in graph.operators]
            return [*options, *model.buffers, *(tensor.shape for graph in graphs for tensor in graph.tensors)]

        bent = copy.copy(seed)
        bent.model = mutations.of_tree(seed.model, rng, focus=rng.choice([operands, lambda model: model]))
        for code in rng.sample(bent.model.operatorCodes, rng.random() < 0.15):  # another op on the same operands
            code.builtinCode, code.deprecatedBuiltinCode = rng.randrange(162), 0
        for buffer in bent.model.buffers:
            buffer.data = buffer.data and np.frombuffer(buffer.data, np.uint8)
        return bent.content()

    def read(self, content, seed, backends):
        _run_model(content, seed.feeds, backends)


class Spoiler(Reference):
    """Gets every step wrong, so that a cross-check has one to save."""

    name = "spoiler"

    def compute(self, node, arrays):
        results = super().compute(node, arrays)
        return results if node.op.moves_data else [np.asarray(~x if x.dtype == bool else x + 1) for x in results]


class Reproducer:
    suffix = ".npz"

    @cached_property
    def seeds(self):
        seeds, registered = [], {"spoiler": f"{__name__}:Spoiler"}
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(discovery._BUILT_IN, registered):
            for model in list(onnx_seeds.models())[:15]:
                report = dn.crosscheck(model, {"x": random((1, 4, 6, 6))}, ("reference", "spoiler"))
                if not report.ok:
                    report.save_reproducer(Path(folder, "step.npz"))
                    seeds.append(Path(folder, "step.npz").read_bytes())
        return seeds

    def sound(self, seed):
        return seed

    def bend(self, seed, rng):
        return mutations.of_archive(seed, rng)

    def read(self, content, seed, backends):
        str(dn.crosscheck(content, backends=("reference", backends[-1]), limits=LIMITS))


class TuningFile:
    suffix = ".json"

    @cached_property
    def seeds(self):
        def last_kernel(backend, node, deadline):
            return {list(backend.kernels(node))[-1].name: 1.0}

        with tempfile.TemporaryDirectory() as folder, mock.patch.object(tuning, "measure", last_kernel):
            self._run(Path(folder, "tuning.json"), "tune_and_cache")
            return [Path(folder, "tuning.json").read_bytes()]

    def sound(self, seed):
        return seed

    def bend(self, seed, rng):
        return mutations.of_json(seed, rng)

    def read(self, content, seed, backends):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tuning.json").write_bytes(content)
            self._run(Path(folder, "tuning.json"), "use_cache")

    def _run(self, path, mode):
        """Whatever the file says, the result must stay right."""
        model, x = dn.Topology(), random((1, 8, 6, 6))
        weights = random((8, 8, 1, 1))
        model.convolution(model.input("x", x.shape), weights)
        with dn.load(model, backend="opencl", crosscheck="off", tuning=mode, tuning_file=path) as net:
            (y,) = net.run({"x": x}).values()
        np.testing.assert_allclose(y, np.einsum("bihw,oi->bohw", x, weights[..., 0, 0]), atol=1e-5)


TARGETS = {"onnx": Onnx(), "tflite": Tflite(), "reproducer": Reproducer(), "tuning": TuningFile()}


def damage(target, seed, rng):
    sound = target.sound(seed)
    while True:
        try:
            content = target.bend(seed, rng) if rng.random() < 0.7 else mutations.of_bytes(sound, rng)
        except (AttributeError, IndexError, OverflowError, TypeError, ValueError, struct.error):
            continue  # the format's own writer cannot express the change
        if content != sound:
            return content
