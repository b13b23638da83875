"""The GPU check reports a mismatch, outlives a crash and keeps to its budget, in rehearsal."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check.plugin import Event
from benchmarks.gpu_check.stage import ROOT, run_tests

pytest.importorskip("xdist")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")

FAULTS = '''
"""One wrong gradient, one crash, and one error that leaves the device broken."""
import os
import pytest
import torch

@pytest.fixture(autouse=True)
def fault(request, monkeypatch):
    from pyg_univgnn.nn import PPGN

    def wrong_in_float32(*args, forward=PPGN.forward, **kwargs):
        out = forward(*args, **kwargs)
        return out + 0.01 * (out - out.detach()) if out.dtype == torch.float32 else out

    monkeypatch.setattr(PPGN, "forward", wrong_in_float32)
    if "conv-1" in request.node.name:
        os.abort()
    if "conv-2" in request.node.name:
        def broken(*args, **kwargs):
            raise RuntimeError("an illegal memory access")
        torch.randn = broken
'''


@pytest.mark.slow
def test_each_planted_fault_is_reported_and_loses_nothing_else(tmp_path):
    (tmp_path / "planted.py").write_text(FAULTS)
    kinds = "conv-1", "conv-2", "PPGN-graph", "KroneckerGNN-graph"
    only = " or ".join(f"[torch-{kind}-raw]" for kind in kinds)
    arguments = "--rehearse", "--workers=1", f"--only={only}", f"--out={tmp_path / 'out.md'}"
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_check", *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTEST_PLUGINS": "planted", "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    report = (tmp_path / "out.md").read_text("utf-8")
    assert result.returncode == 1, report
    skipped = report.count("- skipped: `test_triton_twins.py`")  # Where Triton is absent.
    for text in report, result.stdout:
        assert "This is a rehearsal on a CPU" in text and "Rehearsal: FAILED" in text
        assert f"Comparisons: 1 passed, 3 failed, {skipped} skipped, 0 not run" in text
    entries = report.split("\n- ")
    for parts in (
        ("FAILED", "conv-1", "crashed"),
        ("FAILED", "conv-2", "an illegal memory access"),
        ("FAILED", "conv-2", "crashed"),  # Its worker has made way for a new one.
        ("FAILED", "PPGN-graph", "the gradient of"),
        ("passed", "KroneckerGNN-graph"),
    ):
        assert any(all(part in entry for part in parts) for entry in entries), parts


@pytest.mark.slow
def test_the_deadline_ends_a_test_that_hangs(tmp_path):
    (tests := tmp_path / "test_hang.py").write_text(
        "import time\ndef test_hangs(): time.sleep(100)"
    )
    started = time.monotonic()
    events = list(run_tests([str(tests)], 1, started + 3, {}, tmp_path / "log"))
    assert events[-1] == Event("deadline")
    assert time.monotonic() - started < 30


def ended(kind):
    return [Event("planned", "a"), Event(kind, "a")]


CUT_OFF = [*ended("passed"), Event("planned", "b"), Event("deadline")]


@pytest.mark.parametrize(
    ("comparisons", "rows", "status"),
    [
        (ended("passed"), ended("passed"), 0),
        (ended("passed"), CUT_OFF, 0),
        (ended("passed"), ended("failed"), 1),
        ([*ended("passed"), Event("failed", "a")], [], 1),
        (CUT_OFF, ended("passed"), 3),
        (ended("skipped"), ended("passed"), 3),
        ([Event("deadline")], [], 3),
    ],
)
def test_the_status_is_zero_only_if_every_comparison_ran_and_nothing_failed(
    comparisons, rows, status, tmp_path, monkeypatch
):
    out, stages = tmp_path / "out.md", iter([comparisons, rows])

    def run_stage(*_):
        for event in next(stages):
            yield event
            if event.kind == "passed":  # It is on the disk before the next one comes.
                assert out.read_text("utf-8").endswith("- passed: `a`\n")

    monkeypatch.setattr(command, "run_tests", run_stage)
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--rehearse", f"--out={out}"])
    assert command.main() == status
    assert ("- not run: `b`" in out.read_text("utf-8")) == (CUT_OFF in (comparisons, rows))


def test_a_missing_gpu_is_no_silent_rehearsal(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="2"):
        command.main()
    assert "no CUDA device; --rehearse" in capsys.readouterr().err


def test_the_rows_are_cases_of_the_benchmark():
    from benchmarks.gpu_check.rows import CASES, ROWS, zinc_cases

    assert set(ROWS) <= set(CASES | zinc_cases(Path()))
