"""Check that contenders agree, and measure their memory and their time, interleaved."""

import ctypes
import gc
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

TURN_SECONDS = 0.1
"""A contender repeats its step for this long in each round."""

TOLERANCE = 1e-3
"""Of the largest entry. Gradients are long float32 sums, added in different orders."""


class Contender(NamedTuple):
    step: Callable[[], list[Tensor]]
    """A forward and backward pass, which returns the output and the gradients."""
    comparable: Callable[[list[Tensor]], list[Tensor]] | None = None
    """Lays that result out as the first contender does, less any other weights. None for floors."""


class Figures(NamedTuple):
    seconds: list[float]
    """For one step, in each round."""
    peak_bytes: int


def measure(contenders: Mapping[str, Contender], rounds: int, device: str) -> dict[str, Figures]:
    # Memory comes first, so that it includes the index tables of a new batch.
    peaks = {name: peak_growth(each.step, device) for name, each in contenders.items()}
    check_agreement(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            seconds[name].append(take_turn(contender.step, device))
    return {name: Figures(seconds[name], peaks[name]) for name in contenders}


def check_agreement(contenders: Mapping[str, Contender]) -> None:
    results = {name: lay_out(step()) for name, (step, lay_out) in contenders.items() if lay_out}
    for name, result in list(results.items())[1:]:
        for actual, expected in zip(result, next(iter(results.values())), strict=False):
            torch.testing.assert_close(
                actual,
                expected,
                rtol=0,
                atol=TOLERANCE * expected.abs().max().item(),
                msg=lambda details, name=name: f"{name} computes something else: {details}",
            )


def peak_growth(step: Callable[[], object], device: str) -> int:
    """How far memory rises during a step: resident memory, or on CUDA what torch allocates."""
    gc.collect()
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)  # Or the step would reuse freed memory unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _resident_peak()
    step()
    return _resident_peak() - before


def _resident_peak() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def take_turn(step: Callable[[], object], device: str) -> float:
    seconds: list[float] = []
    while sum(seconds) < TURN_SECONDS:
        start = perf_counter()
        step()
        if torch.device(device).type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(perf_counter() - start)
    return median(seconds)
