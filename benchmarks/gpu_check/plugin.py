"""A plugin of pytest that sends each result down a pipe, and retires a worker that is broken.

Under pytest-xdist, one process hands out the tests and gets their reports, and workers run them.
It replaces a worker that dies, so a crash loses only the test that caused it.
"""

import faulthandler
import json
import os
import sys
import warnings
from collections.abc import Generator, Sequence
from typing import Literal, NamedTuple

import pytest

TEST_SECONDS = 150
"""A test that takes longer is held to hang, and its worker ends."""


class Event(NamedTuple):
    kind: Literal["planned", "passed", "failed", "skipped", "warning", "deadline"]
    test: str = ""
    text: str = ""
    """The reason for a failure or a skip, a warning's message, or what a passed test printed."""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--events", type=int, help="the file descriptor to send events to")


def pytest_configure(config: pytest.Config) -> None:
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(Worker() if is_worker else Sender(config.getoption("events")))


class Sender:
    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.has_plan = descriptor, False

    def send(self, event: Event) -> None:
        with open(self.descriptor, "w", encoding="utf-8", closefd=False) as pipe:
            print(json.dumps(event), file=pipe)

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        for test in () if self.has_plan else ids:
            self.send(Event("planned", test))
        self.has_plan = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.send(Event(report.outcome, report.nodeid, describe(report)))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.send(Event(report.outcome, report.nodeid, describe(report)))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        self.send(Event("warning", text=str(warning_message.message)))


def describe(report: pytest.TestReport | pytest.CollectReport) -> str:
    if report.passed:
        return report.capstdout
    if report.skipped:
        return report.longrepr[-1].removeprefix("Skipped: ")
    return report.longreprtext


class Worker:
    def __init__(self) -> None:
        self.stderr = os.dup(sys.__stderr__.fileno())  # Pytest redirects it during a test.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self.has_failed = False
        faulthandler.dump_traceback_later(TEST_SECONDS, exit=True, file=self.stderr)
        result = yield
        if self.has_failed and not device_works():
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.has_failed |= report.failed


def device_works() -> bool:
    """After an illegal address or a broken capture, every CUDA call of the process may fail."""
    import torch

    try:
        torch.randn(1, device="cuda" if torch.cuda.is_initialized() else "cpu").item()
    except RuntimeError:
        return False
    return True
