"""A small Llama, in the ops that ONNX Runtime GenAI's builder writes."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import dualnet as dn

from .common import BACKENDS, Benchmark, load, options_for

_WORDS, _WIDTH, _WIDE, _HEADS, _GROUPS, _DEPTH, _LAYERS, _CONTEXT = 4096, 256, 768, 4, 2, 64, 4, 2048
_TOKENS = 16
_CACHES = [f"{layer}.{side}" for layer in range(_LAYERS) for side in ("key", "value")]


def llama() -> bytes:
    rng, nodes, weights = np.random.default_rng(0), list[Any](), list[Any]()

    def node(kind: str, *inputs: Any, outputs: tuple[str, ...] = ("",), **attributes: Any) -> str:
        name, (domain, _, kind) = f"node{len(nodes)}", kind.rpartition(".")
        names = [x if isinstance(x, str) else f"{name}_{index}" for index, x in enumerate(inputs)]
        pairs = zip(inputs, names, strict=True)
        weights.extend(numpy_helper.from_array(np.asarray(x), own) for x, own in pairs if not isinstance(x, str))
        nodes.append(helper.make_node(kind, names, [outputs[0] or name, *outputs[1:]], domain=domain, **attributes))
        return outputs[0] or name

    def linear(x: str, depth: int, features: int, output: str = "") -> str:
        return node("MatMul", x, rng.standard_normal((depth, features), np.float32) / depth**0.5, outputs=(output,))

    def norm(x: str) -> str:
        return node("SimplifiedLayerNormalization", x, np.ones(_WIDTH, np.float32))

    angles = np.outer(np.arange(_CONTEXT), 1e4 ** -np.linspace(0, 1, _DEPTH // 2)).astype(np.float32)
    total = node("Cast", node("Gather", node("Shape", "attention_mask"), 1), to=TensorProto.INT32)
    last = node("Cast", node("Sub", node("ReduceSum", "attention_mask", [1], keepdims=0), 1), to=TensorProto.INT32)
    tables = node("Cos", angles), node("Sin", angles)
    x = node("Gather", rng.standard_normal((_WORDS, _WIDTH), np.float32), "input_ids")
    for layer in range(_LAYERS):
        past, present = ([f"{name}.{layer}.key", f"{name}.{layer}.value"] for name in ("past_key_values", "present"))
        inputs = linear(norm(x), _WIDTH, (_HEADS + 2 * _GROUPS) * _DEPTH), "", "", *past, last, total, *tables
        heads = {"num_heads": _HEADS, "kv_num_heads": _GROUPS, "do_rotary": 1}
        mixed = node("com.microsoft.GroupQueryAttention", *inputs, outputs=("", *present), **heads)
        x = node("Add", x, linear(mixed, _HEADS * _DEPTH, _WIDTH))
        normed = norm(x)
        gate, up = linear(normed, _WIDTH, _WIDE), linear(normed, _WIDTH, _WIDE)
        x = node("Add", x, linear(node("Mul", node("Mul", gate, node("Sigmoid", gate)), up), _WIDE, _WIDTH))
    linear(norm(x), _WIDTH, _WORDS, "logits")

    def caches(name: str) -> list[Any]:
        return [port(f"{name}.{cache}", TensorProto.FLOAT, [1, _GROUPS, name, _DEPTH]) for cache in _CACHES]

    port = helper.make_tensor_value_info
    tokens = [port(name, TensorProto.INT64, [1, name]) for name in ("input_ids", "attention_mask")]
    outputs = [port("logits", TensorProto.FLOAT, [1, "input_ids", _WORDS]), *caches("present")]
    graph = helper.make_graph(nodes, "llama", tokens + caches("past_key_values"), outputs, weights)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


class Decoder(Benchmark):
    """`length` is the prompt's. The tokens after it come 16 to a sample."""

    params, param_names = (BACKENDS, [64, 1024]), ("backend", "length")

    def prepare(self, backend: str, length: int) -> None:
        if not hasattr(dn, "Generator"):
            raise NotImplementedError("this commit has no Generator")
        self.generator = dn.Generator(content := llama(), **options_for(backend))
        self.prompt, self.first_tokens = list(range(length)), itertools.cycle((0, 1))
        self.net, self.feeds = load(content, backend), self.generator.example_feeds(self.prompt)[1]
        for warm_up in (self.time_prompt, self.time_tokens, self.time_tokens_in_a_loop):
            warm_up()

    def time_prompt(self, *_: Any) -> None:
        self.prompt[0] = next(self.first_tokens)  # so that no cache is reused
        self.generator.generate(self.prompt, max_new_tokens=1)

    def time_tokens(self, *_: Any) -> None:
        self.generator.generate(self.prompt, max_new_tokens=_TOKENS)

    def time_tokens_in_a_loop(self, *_: Any) -> None:
        feeds = self.feeds
        for count in range(_TOKENS):
            results = self.net.run(feeds)
            feeds = {f"past_key_values.{cache}": results[f"present.{cache}"] for cache in _CACHES}
            feeds["input_ids"] = results["logits"].argmax(2)
            feeds["attention_mask"] = np.ones((1, len(self.prompt) + count + 2), np.int64)
