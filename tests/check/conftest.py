from types import SimpleNamespace

import pytest

from check.doubles import Double
from dualnet.backend import discovery
from dualnet.check import record
from dualnet.support import cache


@pytest.fixture(autouse=True)
def passes(monkeypatch):
    """The records of passed checks, in memory: one left on disk by an earlier test would excuse a planted fault."""
    stored = {}
    stand_in = SimpleNamespace(
        digest=cache.digest,
        load=lambda kind, key: stored.get(key),
        store=lambda kind, key, payload: stored.update({key: payload}),
    )
    monkeypatch.setattr(record, "cache", stand_in)
    return stored


@pytest.fixture(autouse=True)
def double(monkeypatch):
    """Registers the backend "double"."""
    monkeypatch.setitem(discovery._BUILT_IN, "double", "check.doubles:Double")
    monkeypatch.setattr(Double, "faults", {})
    return Double
