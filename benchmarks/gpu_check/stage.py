"""Run some tests in processes of their own, until they end or a deadline comes."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Timer

import pytest

from benchmarks.gpu_check.plugin import Event

ROOT = Path(__file__).parents[2]

OPTIONS = [
    *("-p", "benchmarks.gpu_check.plugin", "-p", "xdist", "-p", "no:cacheprovider"),
    # The tests start in their order, and a worker that dies is always replaced.
    *("--dist=load", "--maxschedchunk=1", "--max-worker-restart=10000"),
    # A warning that only a device gives is reported, and does not hide the comparison.
    *("-o", "filterwarnings=ignore:`torch.jit.script` is"),
]


def run_tests(
    arguments: Sequence[str],
    workers: int,
    deadline: float,
    environment: Mapping[str, str],
    log: Path,
) -> Generator[Event, None, None]:
    """Yield what happens, as it happens. The deadline is a time of ``time.monotonic``."""
    reading, writing = os.pipe()
    command = [sys.executable, "-m", "pytest", *OPTIONS, f"--numprocesses={workers}"]
    with log.open("a") as output:
        process = subprocess.Popen(
            [*command, f"--events={writing}", *arguments],
            cwd=ROOT,
            env={**os.environ, **environment, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[writing],
            start_new_session=True,
        )
    os.close(writing)

    def stop() -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    timer = Timer(deadline - time.monotonic(), stop)
    timer.start()
    try:
        with open(reading, encoding="utf-8") as events:
            # The deadline may cut the last line short.
            yield from (Event(*json.loads(line)) for line in events if line.endswith("\n"))
        status = process.wait()
    finally:
        timer.cancel()
        stop()
    codes = pytest.ExitCode
    if status == -signal.SIGKILL and time.monotonic() >= deadline:
        yield Event("deadline")
    elif status not in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED):
        yield Event("failed", "pytest", f"It ended with the status {status}; see {log}.")
