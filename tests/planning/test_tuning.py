"""The tuning modes, on a backend whose kernels' times and faults the test decides, and then on the real ones."""

import json

import numpy as np
import pytest

import dualnet as dn
from dualnet.backend import Kernel, discovery
from dualnet.planning import tuning
from dualnet.reference import Reference
from graphs import network, random
from opencl.cases import CASES

X = random((3, 4))


class Scripted(Reference):
    name = "scripted"
    seconds, profiled = {}, []

    def kernels(self, node):
        return [Kernel(name=name) for name in self.seconds]

    def compile(self, graph, kernels):
        executable, (kernel, *_) = super().compile(graph, kernels), kernels.values()
        executable.profile = lambda inputs: self.profiled.append(kernel.name) or [self.seconds[kernel.name]]
        if kernel.name == "wrong":
            executable.run = lambda inputs, run=executable.run: [y * 1.001 for y in run(inputs)]
        return executable


@pytest.fixture
def file(monkeypatch, tmp_path):
    monkeypatch.setattr(discovery, "backend_class", lambda name: Scripted)
    monkeypatch.setattr(Scripted, "seconds", {"default": 2, "fast": 1, "slow": 3})
    monkeypatch.setattr(Scripted, "profiled", [])
    return tmp_path / "folder" / "tuning.json"


def chosen(file, mode, x=X, **options):
    net, _ = network(lambda b, x: b.map("exp", x), x, backend="scripted", tuning=mode, tuning_file=file, **options)
    return net.explain().steps[0].kernel


def test_the_winner_is_timed_once_and_then_remembered(file):
    assert chosen(file, "off") == "default"
    assert not file.exists()
    assert chosen(file, "tune_and_cache") == "fast"
    Scripted.profiled.clear()
    assert chosen(file, "tune_and_cache") == chosen(file, "use_cache") == "fast"
    assert chosen(file, "use_cache", random((5, 4))) == "default"
    assert not Scripted.profiled
    content = json.loads(file.read_text())
    assert (content["format"], content["version"], list(content["devices"])) == (
        "dualnet-tuning",
        1,
        ["scripted: NumPy"],
    )


def test_a_wrong_kernel_cannot_win(file):
    Scripted.seconds["wrong"] = 0.1
    with pytest.warns(dn.DualnetWarning, match="kernel wrong of node, whose result is wrong"):
        assert chosen(file, "tune_and_cache") == "fast"


def test_noise_does_not_unseat_the_default(file):
    Scripted.seconds["fast"] = 1.99
    assert chosen(file, "tune_and_cache") == "default"


def test_a_forced_kernel_beats_the_file_and_must_exist(file):
    chosen(file, "tune_and_cache")
    assert chosen(file, "use_cache", kernels={"node": "slow"}) == "slow"
    with pytest.raises(dn.DualnetError, match="no kernel 'other'; it has default, fast, slow"):
        chosen(file, "off", kernels={"node": "other"})


def test_an_entry_that_no_longer_applies_falls_back_or_is_tuned_again(file):
    chosen(file, "tune_and_cache")
    Scripted.seconds = {"default": 2, "new": 1}
    assert [chosen(file, "use_cache"), chosen(file, "tune_and_cache")] == ["default", "new"]


def test_when_time_runs_out_the_defaults_stay(file):
    with pytest.warns(dn.DualnetWarning, match="with 1 of 1 layers left"):
        assert chosen(file, "tune_and_cache", tuning_seconds=1e-9) == "default"


def test_another_devices_table_is_reported_and_kept(file):
    tuning.write_tables(file, {"opencl: Other": {"0123": "fast"}})
    with pytest.warns(dn.DualnetWarning, match="is for opencl: Other, not for scripted: NumPy"):
        assert chosen(file, "use_cache") == "default"
    chosen(file, "tune_and_cache")
    assert list(tuning.read_tables(file)) == ["opencl: Other", "scripted: NumPy"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again(file, encoding):
    chosen(file, "tune_and_cache")
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert chosen(file, "use_cache") == "fast"


@pytest.mark.parametrize("mode", ["use_cache", "tune_and_cache"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": "dualnet-tu', "is not JSON"),
        (b"\xff\x00\x01", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b'{"Intel(R) HD": {"12": ["conv", 3]}}', "is not one of dualnet's"),
        (b'{"format": "dualnet-tuning", "version": 2}', "has version 2, but this dualnet reads version 1"),
        (b'{"format": "dualnet-tuning", "version": 1, "devices": {"a": {"b": 1}}}', "is damaged"),
    ],
    ids=range(6),
)
def test_a_broken_file_is_named_and_left_alone(file, mode, content, message):
    file.parent.mkdir()
    file.write_bytes(content)
    with pytest.raises(dn.DualnetError, match=f"tuning.json {message}"):
        chosen(file, mode)
    assert file.read_bytes() == content


def test_a_missing_file_and_a_place_that_cannot_be_written(file):
    with pytest.raises(dn.DualnetError, match="does not exist"):
        chosen(file, "use_cache")
    with pytest.raises(dn.DualnetError, match="must be a path, not 3"):
        chosen(3, "use_cache")
    file.parent.touch()
    with pytest.raises(dn.DualnetError, match="cannot be written"):
        chosen(file, "tune_and_cache")


def test_real_kernels(native_backend, tmp_path):
    case, file = CASES["depthwise"] if native_backend == "opencl" else CASES["dense"], tmp_path / "tuning.json"
    net, feeds = network(case.function, *case.arrays, backend=native_backend, tuning="tune_and_cache", tuning_file=file)
    (table,) = tuning.read_tables(file).values()
    assert len(table) == 1
    assert set(table.values()) <= {step.kernel for step in net.explain().steps}
    reference, _ = network(case.function, *case.arrays, backend="reference")
    np.testing.assert_allclose(net.run(feeds)["y0"], reference.run(feeds)["y0"], atol=1e-4)
