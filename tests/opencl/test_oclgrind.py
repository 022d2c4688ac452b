"""The kernels in a simulator that checks every access for bounds and for races."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.simulated


def simulate(what, folder):
    """The finished process and Oclgrind's findings. It exits with 0 whatever it finds."""
    assert shutil.which("oclgrind"), "these tests need Oclgrind; `make test` installs it"
    log, script = folder / "findings", Path(__file__).with_name("under_oclgrind.py")
    command = ["oclgrind", "--data-races", "--uniform-writes", "--log", log, sys.executable, script, what]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(command, env=environment, capture_output=True, text=True), log.read_text()


@pytest.mark.parametrize(
    "what",
    [
        "defaults",
        "other_families",
        "core_ops",
        "variants",
        "merged_steps",
        "storages",
        "series",
        "node_cases",
        "decoders",
    ],
)
def test_no_kernel_strays_or_races(what, tmp_path):
    process, findings = simulate(what, tmp_path)
    assert not findings, findings[:3000]
    assert process.returncode == 0, process.stderr[-3000:]


@pytest.mark.parametrize(("fault", "finding"), [("write", "Invalid write of size 4"), ("race", "data race")])
def test_a_planted_fault_is_found(fault, finding, tmp_path):
    assert finding in simulate(fault, tmp_path)[1]
