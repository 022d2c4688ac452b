import numpy as np
from onnx import defs

import op_speed
from asv_bench.single_ops import NO_WORK, SINGLE_OPS
from dualnet.frontends.onnx import ops, registry  # noqa: F401


def test_every_standard_op_has_a_case():
    supported = {name for domain, name in registry.OPERATORS if not domain and defs.has(name)}
    assert supported - NO_WORK - {case.op for case in SINGLE_OPS.values()} == set()


def test_it_reports_a_ratio_and_what_leaves_the_backend(capsys):
    assert op_speed.main(["--only", "^Det$", "--threads", "1"]) == 0
    case, summary = capsys.readouterr().out.splitlines()
    assert case.endswith("x  1 step, not all on the backend") and "lowest Det" in summary


def test_a_wrong_result_fails(monkeypatch, capsys):
    monkeypatch.setattr(np.linalg, "det", lambda x: x[:, 0, 0])
    assert op_speed.main(["--only", "^Det$", "--check"]) == 1
    assert "is off by" in capsys.readouterr().out
