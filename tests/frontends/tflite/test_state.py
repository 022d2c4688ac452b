"""State passes through ports, and a stream that carries it gives what LiteRT's does."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import dualnet as dn
from frontends.tflite.cases import recurrent
from frontends.tflite.files import File, Graph, assert_matches, fed, litert, load, options, result, table
from graphs import assert_close, random


def interpreter(file):
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    engine = Interpreter(model_content=file.content(), experimental_op_resolver_type=resolver)
    engine.allocate_tensors()
    return engine


def assert_streams_alike(file, chunks, backend="reference"):
    engine, net = interpreter(file), load(file, backend)
    (port,), state = engine.get_input_details(), net.initial_state
    for chunk in chunks:
        engine.set_tensor(port["index"], chunk)
        engine.invoke()
        results = net.run({port["name"]: chunk} | state)
        assert_matches(results, {x["name"]: engine.get_tensor(x["index"]) for x in engine.get_output_details()})
        state = {name: results[f"{name}:next"] for name in state}


def handle(graph):
    return graph.op("VAR_HANDLE", [], options("VarHandle", sharedName="recent"), "resource")


def call_setup(file, *graphs, first_value=True):
    setup = Graph(file)
    if first_value:
        setup.op("ASSIGN_VARIABLE", [handle(setup), np.float32([10, 20])], out=[])
    for graph in graphs:
        graph.op("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=setup.index), [])


def streaming(first_value=True):
    """The sum of each input and the two before it."""
    graph = (file := File()).main
    call_setup(file, graph, first_value=first_value)
    recent = handle(graph)
    parts = [graph.op("READ_VARIABLE", [recent], out=result(shape=(2,))), fed((1,), name="x")]
    window = graph.op("CONCATENATION", parts, options("Concatenation"))
    graph.op("ASSIGN_VARIABLE", [recent, graph.op("SLICE", [window, [1], [2]], out=result(shape=(2,)))], out=[])
    return graph.gives(graph.op("SUM", [window, 0], options("Reducer"), result(name="sum")))


def test_variables_become_state_that_the_caller_carries(backend):
    assert_streams_alike(streaming(), np.float32([[1], [2], [4], [8]]), backend)


def test_forgetting_a_variable_is_an_error_that_shows_the_way():
    with pytest.raises(dn.DualnetError, match=r"'recent'.*initial_state"):
        load(streaming()).run({"x": np.float32([1])})


def test_the_initial_state_belongs_to_the_caller():
    net = load(streaming())
    net.initial_state["recent"][:] = 0
    np.testing.assert_array_equal(net.initial_state["recent"], [10, 20])


def test_a_variable_without_a_first_value_is_refused():
    with pytest.raises(dn.DualnetError, match="READ_VARIABLE with tensors of type resource"):
        load(streaming(first_value=False))


@pytest.mark.parametrize("file", list(recurrent()))
def test_a_recurrent_layer_streams_and_starts_at_zero(file):
    (x,) = file.feeds.values()
    assert_streams_alike(file, random((3, *x.shape)))
    assert_matches(load(file).run(file.feeds), litert(file))


@pytest.mark.parametrize("first_value", [True, False])
def test_a_variable_passes_from_one_signature_to_another(first_value):
    file = File()
    writer, reader = file.main, Graph(file)
    call_setup(file, writer, reader, first_value=first_value)
    writer.op("ASSIGN_VARIABLE", [handle(writer), x := fed((2,))], out=[])
    writer.gives(writer.op("ABS", [x], out=result(shape=(2,))))
    kept = reader.op("READ_VARIABLE", [handle(reader)], out=result(shape=(2,)))
    reader.gives(reader.op("SUB", [fed((2,)), kept], options("Sub"), result(shape=(2,))))
    for key, graph in (("write", writer), ("read", reader)):
        ends = ("x", graph.table.inputs[0]), ("y", graph.table.outputs[0])
        inputs, outputs = ([table("TensorMap", name=name, tensorIndex=index)] for name, index in ends)
        signature = table("SignatureDef", signatureKey=key, subgraphIndex=graph.index, inputs=inputs, outputs=outputs)
        file.model.signatureDefs.append(signature)

    engine, (first, second) = interpreter(file), random((2, 2))
    engine.get_signature_runner("write")(x=first)
    written, reading = load(file, signature="write").run({"x": first}), load(file, signature="read")
    got = reading.run({"x": second, "recent": written["recent:next"]})
    assert_close(got["y"], engine.get_signature_runner("read")(x=second)["y"])
    assert list(reading.initial_state) == ["recent"] * first_value
