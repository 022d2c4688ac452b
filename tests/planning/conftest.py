import weakref

import pytest

from dualnet.planning import runner


@pytest.fixture
def plans(monkeypatch):
    """A weak reference to every plan that is built."""
    built, build = [], runner.Plan

    def recording(*arguments, **options):
        built.append(weakref.ref(plan := build(*arguments, **options)))
        return plan

    monkeypatch.setattr(runner, "Plan", recording)
    return built
