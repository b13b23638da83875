"""Compare CUDA with the CPU, then time the main benchmark rows. It has not run on a GPU.

It installs nothing, keeps to a time budget, and writes each result to a file as it comes. It exits
with 1 after a mismatch or a crash, and with 3 if the comparisons did not all run.
"""

import argparse
import os
import platform
import signal
import sys
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.stage import ROOT, run_tests

COMPARISONS = [
    "tests/kernels/test_cuda_models.py",
    "tests/kernels/test_cuda_graphs.py",
    "tests/kernels/test_triton_twins.py",
]
"""The most important come first."""

COMPARISONS_SHARE = 2 / 3
"""Of the budget, at most. The benchmark gets whatever they leave."""

MOST_WORKERS = 8
"""Each holds a CUDA context, and compiles its own loops while Numba's cache is empty."""

REHEARSAL = (
    "**This is a rehearsal on a CPU. Nothing ran on a GPU, and the times say nothing of one.** "
    "Triton's kernels ran in its interpreter, if at all."
)


def main() -> int:
    started = time.monotonic()
    parser = options()
    args = parser.parse_args()
    if not (args.seconds > 0 and args.workers > 0):
        parser.error("need --seconds > 0 and --workers > 0")
    if missing := [name for name in ("torch", "pytest", "xdist") if not find_spec(name)]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}; the extra [dev] has them")
    device = "a CPU" if args.rehearse else name_of_gpu()
    if device is None:
        parser.error("torch finds no CUDA device; --rehearse runs the same steps on a CPU")

    # Without this, `timeout` would end only this process, and leave the workers on the device.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    rehearsal = str(int(args.rehearse))
    environment = {"PYG_UNIVGNN_REHEARSAL": rehearsal, "TRITON_INTERPRET": rehearsal}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if args.rehearse else {}
    selection = ["-k", args.only] if args.only else []
    notice = [REHEARSAL] if args.rehearse else []

    with Report(args.out) as report:
        report.paragraphs(f"# GPU check on {device}", *notice, versions())
        if args.only:
            report.paragraphs(f"Only the tests that match `{args.only}` are run.")
        comparisons = report.stage(
            "Comparisons with the CPU",
            run_tests(
                [*COMPARISONS, *selection],
                args.workers,
                started + COMPARISONS_SHARE * args.seconds,
                environment | {"OMP_NUM_THREADS": "1"},
                report.log,
            ),
        )
        # One worker, so that nothing else uses the device while a row is timed.
        rows = ["benchmarks/gpu_check/rows.py", *selection]
        benchmark = report.stage(
            "Benchmark", run_tests(rows, 1, started + args.seconds, environment, report.log)
        )
        if comparisons.failed or benchmark.failed:
            status, verdict = 1, "FAILED"
        elif comparisons.not_run or not comparisons.passed:
            status, verdict = 3, "INCOMPLETE"
        else:
            status, verdict = 0, "PASSED"
        report.paragraphs(
            f"## {'Rehearsal' if args.rehearse else 'Result'}: {verdict}",
            f"- Comparisons: {comparisons}.\n- Benchmark rows: {benchmark}.",
            f"It took {time.monotonic() - started:.0f} s. Tracebacks are in {report.log}.",
            *notice,
        )
    return status


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    option, workers = parser.add_argument, min(os.cpu_count() or 1, MOST_WORKERS)
    option("--rehearse", action="store_true", help="let the CPU stand in for the GPU")
    option("--out", type=Path, default=ROOT / "runs/gpu-check.md", help="default runs/gpu-check.md")
    option("--seconds", type=float, default=450, help="the time budget (default 450)")
    option("--workers", type=int, default=workers, help=f"for the comparisons (default {workers})")
    option("--only", metavar="EXPRESSION", help="choose comparisons and rows, as pytest's -k does")
    return parser


def name_of_gpu() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def versions() -> str:
    def version(package: str) -> str:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return "absent"

    packages = "torch", "torch-geometric", "triton", "numpy", "numba", "pelican-lite"
    listed = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"Python {platform.python_version()}, {listed}; {os.cpu_count()} cores."


if __name__ == "__main__":
    sys.exit(main())
