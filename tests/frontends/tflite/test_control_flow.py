import numpy as np
import pytest
from flatbuffers import flexbuffers

import dualnet as dn
from frontends.tflite.cases import i32
from frontends.tflite.files import File, Graph, assert_matches, check, fed, litert, load, options, result, run
from graphs import random


def scaling(file, factor):
    graph = Graph(file)
    (x,) = graph.takes(result(shape=(3,)))
    graph.gives(graph.op("MUL", [x, factor], options("Mul")))
    return graph.index


def branching():
    """The condition is computed, and both branches are used twice."""
    file, x = File(), fed((3,), name="x")
    graph, branches = file.main, {"thenSubgraphIndex": scaling(file, 2.0), "elseSubgraphIndex": scaling(file, -3.0)}
    for _ in range(2):
        positive = graph.op("GREATER", [graph.op("SUM", [x, 0], options("Reducer")), 0.0], out="bool")
        x = graph.op("IF", [positive, x], options("If", **branches), result(shape=(3,)))
    return graph.gives(x)


def loop(keeps_going):
    """Each turn appends the running sum of the rows to a list, as converted recurrent layers do."""
    file = File()

    def state():
        return [result("int32"), result(shape=(5, 3)), result(shape=(1, 3))]

    condition, body = Graph(file), Graph(file)
    condition.gives(keeps_going(condition, *condition.takes(*state())))
    step, rows, sums = body.takes(*state())
    start = body.op("PACK", [body.op("FLOOR_MOD", [step, 5], out="int32"), 0], options("Pack", valuesCount=2), "int32")
    last = body.op("STRIDED_SLICE", [sums, [-1], [0], [1]], options("StridedSlice", endMask=1))
    total = body.op("ADD", [body.op("SLICE", [rows, start, [1, -1]]), last], options("Add"))
    sums = body.op("CONCATENATION", [sums, total], options("Concatenation"))
    body.gives(body.op("ADD", [step, 1], options("Add"), "int32"), rows, sums)
    settings = options("While", condSubgraphIndex=condition.index, bodySubgraphIndex=body.index)
    start = [0, fed(np.abs(random((5, 3))), name="rows"), np.zeros((1, 3), np.float32)]
    turns, _, sums = file.main.op("WHILE", start, settings, state())
    return file.main.gives(turns, sums)


def counted(graph, step, rows, sums):
    return graph.op("LESS", [step, 5], out="bool")


def until_large(graph, step, rows, sums):
    return graph.op("LESS", [graph.op("REDUCE_MAX", [sums, i32(0, 1)], options("Reducer")), 9.0], out="bool")


def composite():
    file = File()
    settings = options("StableHLOComposite", name="my.scale", decompositionSubgraphIndex=scaling(file, 5.0))
    settings.compositeAttributes = list(flexbuffers.Dumps({"factor": 5.0}))
    return file.main.gives(file.main.op("STABLEHLO_COMPOSITE", [fed((3,))], settings, result(shape=(3,))))


def test_a_branch_follows_the_data(backend):
    file = branching()
    with load(file, backend) as net:
        for sign in (1, -1, 1):
            feeds = {"x": np.float32([1, 2, -1]) * sign}
            assert_matches(net.run(feeds), litert(file, feeds))


def test_a_counted_loop_becomes_one_plan(tmp_path):
    check(loop(counted))
    run(loop(counted), dump_dir=tmp_path)
    assert len({path.name.split("_")[0] for path in tmp_path.iterdir()}) == 1


def test_a_loop_runs_as_long_as_its_data_says(backend):
    file = loop(until_large)
    with load(file, backend) as net:
        for scale in (1, 3):
            feeds = {"rows": file.feeds["rows"] * scale}
            assert_matches(net.run(feeds), litert(file, feeds))


def test_an_endless_loop_meets_the_limit():
    endless = loop(lambda graph, step, *_: graph.op("GREATER", [step, -1], out="bool"))
    with pytest.raises(dn.DualnetError, match=r"WHILE .* turns is 21, above the limit"):
        run(endless, limits=dn.Limits(iterations=20))


def test_a_composite_runs_its_decomposition():
    check(composite())


def nested(depth, last=None):
    """Each graph has the next on both sides of a branch."""
    file = File()
    graphs = [file.main, *(Graph(file) for _ in range(depth))]
    for graph in graphs:
        (x,), callee = graph.takes(fed((3,))), last if graph is graphs[-1] else graph.index + 1
        settings = options("If", thenSubgraphIndex=callee, elseSubgraphIndex=callee)
        graph.gives(graph.op("NEG", [x]) if callee is None else graph.op("IF", [True, x], settings))
    return file


@pytest.mark.parametrize(
    ("file", "fault"),
    [
        (nested(2, last=1), "calls itself"),
        (nested(1, last=9), "subgraph 9"),
        (nested(40), "depth of subgraphs"),
        (nested(30), "with calls expanded"),
    ],
)
def test_calls_that_never_end_are_refused_at_once(file, fault):
    with pytest.raises(dn.DualnetError, match=fault):
        load(file)
