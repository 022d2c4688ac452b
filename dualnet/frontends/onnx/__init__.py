"""Reads ONNX models. It may use `dualnet.ops`, `ir` and what the frontends share, but no other format."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from dualnet.errors import InputError, LimitError, ModelError
from dualnet.frontends.onnx import datatypes, ops, overrides, proto, summary, wire
from dualnet.frontends.onnx.tensors import TensorReader
from dualnet.frontends.onnx.translate import Scope, Translator
from dualnet.frontends.source import Source
from dualnet.frontends.strangers import identify
from dualnet.frontends.summary import Summary
from dualnet.ir.program import RANDOM_STATE, Port, Program, needed
from dualnet.options import Options

__all__ = ["ops", "read", "summarize"]

_FIRST_TAG = 0x08
"""Writers begin with the IR version."""
_MESSAGES_PER_SUBGRAPH, _OTHER_MESSAGES = 3, 16


def read(source: Source, options: Options) -> Program:
    with _bounded_nesting(source, options):
        return _to_program(*_decode(source, options), source, options)


def summarize(source: Source, options: Options) -> Summary:
    with _bounded_nesting(source, options):
        return summary.summarize(*_decode(source, options))


@contextmanager
def _bounded_nesting(source: Source, options: Options) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise LimitError(
            f"{source} nests deeper than the limit of {options.limits.nesting}, or than Python's stack allows. "
            "To allow it, pass limits=dualnet.Limits(nesting=...)."
        ) from None


def _decode(source: Source, options: Options) -> tuple[proto.Model, proto.Graph]:
    try:
        model = wire.decode(proto.Model, source, options.limits.nesting * _MESSAGES_PER_SUBGRAPH + _OTHER_MESSAGES)
        if model.graph is None or not model.opsets:
            raise wire.Malformed(f"it has no {'graph' if model.graph is None else 'opset'}; is it truncated?")
    except wire.Malformed as error:
        if stranger := identify(source):
            raise ModelError(f"{source} is not an ONNX or TFLite model: it is {stranger}") from None
        verdict = "is a damaged ONNX file" if source.read(0, 1)[0] == _FIRST_TAG else "is not an ONNX or TFLite model"
        raise ModelError(f"{source} {verdict}: {error}") from None
    return model, model.graph


def _to_program(model: proto.Model, graph: proto.Graph, source: Source, options: Options) -> Program:
    overrides.fix_sizes(graph, options.sizes)
    overrides.replace_initializers(graph, options.initializers)
    computed = [name for node in graph.nodes for name in node.outputs if name]
    names = {*computed, *(info.name for info in graph.inputs), *(tensor.name for tensor in graph.initializers)}
    if RANDOM_STATE in names:
        raise ModelError(f"the name {RANDOM_STATE!r} is reserved")
    declared = {info.name: info for info in graph.outputs}
    results = list(options.outputs or declared)
    for name in options.outputs or ():
        if name not in names:
            similar = ", ".join(map(repr, difflib.get_close_matches(name, names) or declared))
            raise InputError(f"the model has no value {name!r} to give as an output; it has, for example, {similar}")
    if not results:
        raise ModelError("the model has no outputs")
    if options.debug:
        steps = (node for node in graph.nodes if node.op_type != "Constant")
        results = list(dict.fromkeys([*results, *(name for node in steps for name in node.outputs if name)]))

    translator = Translator(model, TensorReader(source.path, options.limits), options, names)
    options.limits.check("nodes", translator.count_nodes(graph.nodes), "the number of nodes, with functions inlined,")
    scope = Scope(proto.versions(model.opsets))
    translator.graph(graph, scope, results)
    outputs = {name: translator.port(declared.get(name) or proto.ValueInfo(name)) for name in results}
    for name in declared.keys() & outputs.keys() & translator.narrow.keys():
        translator.missing.add(str(datatypes.unsupported(translator.narrow[name])), name)

    read = needed(scope.statements, results)[1]
    inputs: dict[str, Port] = {}
    for info in graph.inputs:
        if info.name not in translator.narrow:  # such a default could not be overridden
            port = translator.port(info)
            has_default, unused = info.name in scope.constants, options.outputs is not None and info.name not in read
            inputs[info.name] = replace(port, optional=port.optional or has_default or unused, has_default=has_default)
    translator.missing.refuse()
    metadata = {
        "producer_name": model.producer,
        "domain": model.domain,
        "version": model.version,
        "description": model.doc,
        "graph_name": graph.name,
        "graph_description": graph.doc,
        "custom_metadata_map": {entry.key: entry.value for entry in model.metadata},
    }
    return Program(scope.statements, results, scope.constants, inputs, outputs, translator.random, metadata)
