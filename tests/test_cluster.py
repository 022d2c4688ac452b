import itertools
import os
import signal

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from onnx import parser

import dualnet as dn
from dualnet.cluster import ClusterNetwork
from graphs import assert_close, random

MODEL = parser.parse_model("""
<ir_version: 9, opset_import: ["": 18]>
scale (float[n, 3] x, float[n, 3] y, float gain) => (float[n, 3] mixed, float[n, 1] sums, float total)
<int64[1] axes = {1}> {
    scaled = Mul(x, gain)
    mixed = Add(scaled, y)
    sums = ReduceSum(mixed, axes)
    total = ReduceSum<keepdims=0>(mixed)
}""").SerializeToString()
ROWS = {"outputs": ["mixed", "sums"], "backend": "reference"}


@pytest.fixture(scope="module")
def client():
    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=2, scheduler_kwargs=scheduler, **local) as cluster:
        client = Client(cluster, set_as_default=False)
        yield client
        client.close()


def batch(number):
    return {"x": np.full((2, 3), number, np.float32), "y": np.zeros((2, 3), np.float32), "gain": np.float32(2)}


def test_a_stream_keeps_its_order_and_shows_progress(client, capsys, tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    with ClusterNetwork(tmp_path / "model.onnx", client) as net:
        (tmp_path / "model.onnx").unlink()  # the workers need no shared disk
        totals = [outputs["total"] for outputs in net.map([batch(number) for number in range(30)])]
        backends = {device.backend for device in net.devices().values()}
    assert totals == [12 * number for number in range(30)]
    assert backends == {dn.load(MODEL).backend}
    assert "30/30" in capsys.readouterr().err


def test_an_endless_stream_may_reuse_its_arrays(client):
    feeds, taken = batch(0), []

    def stream():
        for number in itertools.count():
            feeds["x"][:] = number
            taken.append(number)
            yield feeds

    with ClusterNetwork(dn.load(MODEL, backend="reference"), client) as net:
        totals = [outputs["total"] for outputs in itertools.islice(net.map(stream(), progress=False), 20)]
    assert totals == [12 * number for number in range(20)]
    assert len(taken) <= 20 + 8


def test_arrays_are_cut_along_their_first_axis(client):
    x, y = random((23, 3)), random((23, 3), seed=1)
    feeds = {"x": da.from_array(x, (5, 2)), "y": da.from_array(y, (9, 3)), "gain": np.float32(3)}
    with ClusterNetwork(MODEL, client, **ROWS) as net:
        lazy = net.map_array(feeds)
        assert lazy["sums"].chunks == ((5, 5, 5, 5, 3), (1,))
        for outputs in (client.gather(client.compute(lazy)), net.run(feeds, progress=False)):
            assert_close(outputs["mixed"], x * 3 + y)
            assert_close(outputs["sums"], (x * 3 + y).sum(1, keepdims=True))


def test_each_worker_loads_the_model_once_and_frees_it(client, tmp_path):
    class Witness(str):
        """An option that says where it is unpickled."""

        def __reduce__(self):
            return sign_in, ()

    def sign_in():
        with open(tmp_path / "loads", "a") as log:
            print(os.getpid(), file=log)
        return "reference"

    with ClusterNetwork(MODEL, client, backend=Witness("reference")) as net:
        for _ in range(2):
            assert len(list(net.map(map(batch, range(40)), progress=False))) == 40
        loaded = client.run(os.getpid, workers=list(net.devices()))
    assert sorted((tmp_path / "loads").read_text().split()) == sorted(map(str, loaded.values()))
    assert net.devices() == {}


def test_a_stream_loses_and_repeats_nothing_when_a_worker_dies(client):
    client.wait_for_workers(2)
    workers, totals = client.run(os.getpid), []
    with ClusterNetwork(MODEL, client, backend="reference") as net:
        for outputs in net.map(map(batch, range(120)), progress=False):
            totals.append(outputs["total"])
            if len(totals) == 40:
                os.kill(workers[next(iter(net.devices()))], signal.SIGKILL)
    assert totals == [12 * number for number in range(120)]
    assert set(client.run(os.getpid).values()) != set(workers.values())


def test_an_array_loses_and_repeats_nothing_when_a_worker_dies(client, tmp_path):
    def die_once_midway(block):
        if block[0, 0] == 150 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    client.wait_for_workers(2)
    rows = np.arange(300, dtype=np.float32).reshape(100, 3)
    x = da.from_array(rows, (2, 3))
    feeds = {"x": x.map_blocks(die_once_midway, meta=rows[:0]), "y": x, "gain": np.float32(2)}
    with ClusterNetwork(MODEL, client, **ROWS) as net:
        assert_close(client.compute(net.map_array(feeds)["mixed"]).result(), rows * 3)
    assert (tmp_path / "died").exists()


def test_mistakes_are_named(client):
    x = da.zeros((6, 3), chunks=(2, 3), dtype=np.float32)
    feeds = {"x": x, "y": x, "gain": np.float32(1)}
    with ClusterNetwork(MODEL, client, backend="reference") as net:
        for call, fault in [
            (lambda: net.map_array(feeds), "'total' has shape"),
            (lambda: net.run(feeds, progress=False), "'total' has shape"),
            (lambda: net.map_array(feeds | {"y": x[:4]}), "one known length"),
            (lambda: net.map_array(batch(0)), "need Dask arrays"),
            (lambda: list(net.map([np.zeros(3)])), "a batch is a dict"),
            (lambda: list(net.map([{"x": np.zeros((2, 3), np.float32)}], progress=False)), "'y' was not fed"),
            (lambda: ClusterNetwork(MODEL, client, thread=2), "unknown option"),
            (lambda: ClusterNetwork(dn.load(MODEL, backend="reference"), client, threads=2), "its own options"),
            (lambda: ClusterNetwork(MODEL), "no Dask cluster"),
        ]:
            with pytest.raises(dn.DualnetError, match=fault):
                call()
    with pytest.raises(dn.DualnetError, match="closed"):
        net.map_array(feeds)
