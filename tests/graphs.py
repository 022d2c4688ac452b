"""Helpers for tests that build core graphs directly, below the frontends."""

import numpy as np

import dualnet as dn
from dualnet.ir.program import Lower, Port, Program, Statement


def random(shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(0, 2, shape).astype(bool) if dtype == np.bool_ else rng.integers(-100, 100, shape).astype(dtype)


def program(function, arrays, outputs=1):
    """One statement named "node": `function(builder, *inputs)`, over inputs x0, x1, ... and outputs y0, y1, ..."""
    inputs = {f"x{i}": Port(f"x{i}", array.dtype, array.shape) for i, array in enumerate(arrays)}
    results = {f"y{i}": Port(f"y{i}", None, None) for i in range(outputs)}
    statement = Statement("node", "Test", tuple(inputs), tuple(results), Lower(function))
    return Program([statement], list(results), {}, inputs, results)


def network(function, *arrays, outputs=1, **options):
    """The network of `function`, and its feeds."""
    net = dn.Network(program(function, arrays, outputs), **{"crosscheck": "off", **options})
    return net, dict(zip(net.inputs, arrays, strict=True))


def compute(function, *arrays, outputs=1, **options):
    net, feeds = network(function, *arrays, outputs=outputs, **options)
    with net:
        results = list(net.run(feeds).values())
    return results[0] if outputs == 1 else results


def assert_close(got, want, tolerance=2e-6):
    """Floats may differ by `tolerance` times the largest finite expected value. All else must match."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want)
        return
    scale = np.abs(want[np.isfinite(want)].astype(np.float64)).max(initial=0)
    np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol=0, atol=tolerance * scale)
