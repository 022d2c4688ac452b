"""The check that a network makes by itself, and what it remembers."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

import dualnet as dn
from check.doubles import chain, gain_network, normal
from dualnet.backend import Kernel
from dualnet.check import comparison


@pytest.fixture
def checks(monkeypatch):
    """Grows by one for each plan that is checked."""
    made, examine = [], comparison.Comparison._examine
    monkeypatch.setattr(comparison.Comparison, "_examine", lambda *arguments: made.append(1) or examine(*arguments))
    return made


def model_of(nodes, outputs=("y",), shape=("batch", 12)):
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    return helper.make_model(
        helper.make_graph(nodes, "g", inputs, results), opset_imports=[helper.make_opsetid("", 18)]
    )


def any_batch():
    return model_of([helper.make_node("Tanh", ["x"], ["y"], "tanh")])


@pytest.mark.parametrize(
    ("backend", "mode", "expected"),
    [("opencl", None, 1), ("opencl", "always", 3), ("opencl", "off", 0), ("cpu", None, 0), ("cpu", "always", 3)],
)
def test_how_many_of_three_runs_are_checked(checks, backend, mode, expected):
    topology, feeds = chain()
    net = dn.Network(topology, backend=backend, **({"crosscheck": mode} if mode else {}))
    first, *later = (net.run(feeds)["relu4"] for _ in range(3))
    assert len(checks) == expected
    assert all(np.array_equal(first, result) for result in later)


def test_a_mismatch_raises_every_time_with_the_node_and_the_report(double, passes):
    double.faults["conv2"] = lambda y: y * 1.001
    topology, feeds = chain()
    net = dn.Network(topology, backend="double")
    for call in (net.run, lambda feeds: net.execute(net.upload(feeds))):
        with pytest.raises(dn.CrosscheckError, match=r"double is wrong at 'conv2', 'relu2'.*1\.001 times") as raised:
            call(feeds)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.node, error.report.first.nodes) == ("conv2, relu2", ("conv2", "relu2"))
    assert not passes


def test_a_pass_is_remembered_for_the_same_model_and_options_only(checks):
    def is_checked(topology, feeds, **options):
        before = len(checks)
        dn.Network(topology, backend="double", **options).run(feeds)
        return len(checks) > before

    assert [is_checked(*chain()), is_checked(*chain())] == [True, False]
    assert is_checked(*chain((1, 1, 2, 1)))
    assert is_checked(*chain(), precision="f16")
    assert is_checked(*chain(), optimize=False)
    assert not is_checked(*chain())


def test_a_new_driver_is_checked_again(checks, double, monkeypatch):
    topology, feeds = chain()
    dn.Network(topology, backend="double").run(feeds)
    monkeypatch.setattr(np, "__version__", "99")  # which is this backend's driver
    dn.Network(topology, backend="double").run(feeds)
    assert len(checks) == 2


def test_a_new_shape_is_checked_only_if_it_takes_a_new_kernel(checks, double, monkeypatch):
    monkeypatch.setattr(double, "kernels", lambda _, node: [Kernel(name="big" if node.output.size > 99 else "small")])
    net = dn.load(any_batch(), backend="double")
    counts = [net.run({"x": normal(batch, 12)}) and len(checks) for batch in (1, 2, 20, 30, 3)]
    assert counts == [1, 1, 2, 2, 2]
    dn.load(any_batch(), backend="double").run({"x": normal(50, 12)})
    assert len(checks) == 2


@pytest.mark.parametrize("constant", [0, 1])
def test_a_warm_up_records_no_pass(checks, passes, constant):
    swapped = dn.CustomOp("same", lambda x: x, opencl="out[i] = in0[i ^ 1];")
    topology, feeds = gain_network(swapped)
    net = dn.Network(topology, backend="opencl")
    for _ in range(3):
        net.run({"x": np.full_like(feeds["x"], constant)})
    assert (len(checks), passes) == (1, {})
    with pytest.raises(dn.CrosscheckError, match="'gain'"):
        net.run(feeds)


def test_warming_up_many_shapes_costs_one_check(checks):
    net = dn.load(any_batch(), backend="double")
    for batch in (1, 2, 3, 2):
        net.run({"x": np.zeros((batch, 12), np.float32)})
    assert len(checks) == 1
    net.run({"x": normal(3, 12)})
    assert len(checks) == 2


def test_a_wrong_index_is_blamed_on_the_step_that_computed_it(double):
    nodes = [
        helper.make_node("ArgMax", ["x"], ["best"], "best", axis=1),
        helper.make_node("Gather", ["x", "best"], ["y"], "pick", axis=1),
    ]
    model, feeds = model_of(nodes), {"x": normal(2, 12)}
    double.faults["best"] = lambda y: y + 100
    assert dn.crosscheck(model, feeds, ("reference", "double")).first.nodes == ("best",)
    with pytest.raises(dn.CrosscheckError, match="double is wrong at 'best'"):
        dn.load(model, backend="double").run(feeds)


def test_a_wrong_index_that_was_fed_is_the_users_error():
    nodes = [
        helper.make_node("Cast", ["x"], ["at"], to=TensorProto.INT64),
        helper.make_node("Gather", ["x", "at"], ["y"], "pick", axis=1),
    ]
    with pytest.raises(dn.DualnetError, match=r"'pick'.*outside the range") as raised:
        dn.load(model_of(nodes), backend="double").run({"x": normal(2, 12) * 100})
    assert not isinstance(raised.value, dn.CrosscheckError)


def test_threads_that_start_together_share_one_check(checks):
    topology, feeds = chain()
    net = dn.Network(topology, backend="double")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(net.run, [feeds] * 8))
    assert len(checks) == 1


def test_the_steps_after_a_data_dependent_shape_are_checked(double):
    nodes = [
        helper.make_node("NonZero", ["x"], ["places"], "find"),
        helper.make_node("Cast", ["places"], ["y"], "late", to=TensorProto.FLOAT),
    ]
    double.faults["late"] = lambda y: y + 1
    with pytest.raises(dn.CrosscheckError, match="'late'"):
        dn.load(model_of(nodes), backend="double").run({"x": normal(2, 12)})


def test_a_later_process_does_not_check_again(tmp_path):
    script = """
import sys, numpy as np, dualnet as dn
t = dn.Topology()
t.custom(dn.CustomOp("gain", lambda x: x * 2, opencl=sys.argv[1]), [t.input("x", (1, 4, 6, 6))])
dn.Network(t, backend="opencl").run({"x": np.arange(144, dtype=np.float32).reshape(1, 4, 6, 6)})
print("dualnet.check.comparison" in sys.modules)
"""

    def checks_anew(body):
        environment = os.environ | {"DUALNET_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", script, body], env=environment, text=True).strip()

    bodies = ["out[i] = 2 * in0[i];"] * 2 + ["out[i] = in0[i] + in0[i];"]
    assert list(map(checks_anew, bodies)) == ["True", "False", "True"]


def test_a_built_network_reports_on_request(double):
    double.faults["conv2"] = lambda y: y * 2
    topology, feeds = chain()
    report = dn.Network(topology, backend="double", crosscheck="off").crosscheck(feeds)
    assert ([side.backend for side in report.sides], report.first.nodes[0]) == (["double", "cpu"], "conv2")


def test_heavy_steps_that_are_right_never_reach_the_slow_reference():
    topology, feeds = chain((1, 1), features=32, size=40)
    thorough = dn.crosscheck(topology, feeds)
    assert {(step.side, step.judge) for step in thorough.steps if "Conv" in step.op} == {
        ("cpu", "opencl"),
        ("opencl", "cpu"),
    }
    quick = dn.Network(topology, backend="opencl").crosscheck(feeds)
    assert {step.judge for step in quick.steps if "Conv" in step.op} == {"cpu plan", "opencl plan"}


def test_a_heavy_step_that_is_wrong_is_convicted_by_the_reference(double):
    double.faults["conv2"] = lambda y: y * 1.001
    report = dn.crosscheck(*chain((1, 1), features=32, size=40), ("cpu", "double"))
    assert [(step.side, step.nodes[0], step.judge) for step in report.faults] == [("double", "conv2", "float64")]


def test_inner_tensors_that_are_asked_for_are_checked_and_right(native_backend):
    topology, feeds = chain((1, 1))
    want = dn.Network(topology, backend="reference", debug=True).run(feeds)
    assert {"conv1", "relu1", "conv2", "relu2"} <= set(want)
    for options in ({"debug": True}, {"outputs": ["conv2", "relu1"]}):
        got = dn.Network(topology, backend=native_backend, crosscheck="always", **options).run(feeds)
        assert list(got) == options.get("outputs", list(want))
        assert all(np.allclose(got[name], want[name], atol=1e-5) for name in got)
