"""Check that contenders agree, and measure their memory and their time, interleaved."""

import ctypes
import gc
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter
from types import ModuleType
from typing import Literal, NamedTuple

import torch
from torch import Tensor

TURN_SECONDS = 0.1
"""A contender repeats its step for this long in each round."""

PEER_SECONDS = 10
"""A peer whose steps have taken this long sits out the rounds after the second."""

TOLERANCE = 1e-3
"""Of the largest entry. Gradients are long float32 sums, added in different orders."""

ROUGH_TOLERANCE = 0.05
"""Of a tensor's norm, where rounding can take entries across a ReLU's corner."""


class Contender(NamedTuple):
    step: Callable[[], list[Tensor]]
    """A forward and backward pass, which returns the output and the gradients."""
    comparable: Callable[[list[Tensor]], list[Tensor]] | None = None
    """Lays that result out as the first contender does, less any other weights. None for floors."""
    role: Literal["ours", "floor", "peer", "earlier"] = "ours"
    of: Sequence[str] = ("ours",)
    """Whose floor, peer or earlier version it is. Several floors of one contender add up."""
    rebuild: Callable[[ModuleType], "Contender | None"] | None = None
    """The same, from another version's ``nn``, if that has it."""
    agrees_roughly: bool = False
    """Whether the whole result of ``step`` is compared too, within ``ROUGH_TOLERANCE``."""


Contenders = dict[str, Contender]


class Figures(NamedTuple):
    seconds: list[float]
    """For one step, in each round that it took part in."""
    peak_bytes: int


def measure(contenders: Mapping[str, Contender], rounds: int, device: str) -> dict[str, Figures]:
    for contender in contenders.values():
        if contender.role == "earlier":
            contender.step()  # Compiles its kernels.
    # Memory comes first, so that it includes the index tables of a new batch.
    peaks = {name: peak_growth(each.step, device) for name, each in contenders.items()}
    check_agreement(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        # A contender finds the allocator as the last one left it, so the order alternates.
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            each, times = contenders[name], seconds[name]
            if each.role != "peer" or turn < 2 or sum(times) <= PEER_SECONDS:
                times.append(take_turn(each.step, device))
    return {name: Figures(seconds[name], peaks[name]) for name in contenders}


def check_agreement(contenders: Mapping[str, Contender]) -> None:
    """Each is compared with the first that has the same ``of``."""
    firsts: dict[Sequence[str], tuple[list[Tensor], list[Tensor]]] = {}
    for name, each in contenders.items():
        if each.comparable is None:
            continue
        result = each.comparable(timed := each.step())
        first, first_timed = firsts.setdefault(tuple(each.of), (result, timed))
        if first is result:
            continue
        for actual, expected in zip(result, first, strict=False):
            torch.testing.assert_close(
                actual,
                expected,
                rtol=0,
                atol=TOLERANCE * expected.abs().max().item(),
                msg=lambda details, name=name: f"{name} computes something else: {details}",
            )
        for actual, expected in zip(timed, first_timed, strict=True) if each.agrees_roughly else ():
            if not (gap := (actual - expected).norm()) <= ROUGH_TOLERANCE * expected.norm():
                share = gap / expected.norm()
                raise AssertionError(f"{name} computes something else: {share:.1%} of a gradient")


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
    _synchronize(device)  # Or the first step would pay for work that others have queued.
    while sum(seconds) < TURN_SECONDS:
        start = perf_counter()
        step()
        _synchronize(device)
        seconds.append(perf_counter() - start)
    return median(seconds)


def _synchronize(device: str) -> None:
    if (kind := torch.device(device).type) == "cuda":
        torch.cuda.synchronize(device)
    elif kind != "cpu":
        getattr(torch, kind).synchronize()
