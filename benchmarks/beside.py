"""Time our contenders beside those of an earlier commit, interleaved in one process."""

import re
import subprocess
import sys
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from io import BytesIO
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from benchmarks.cases import Case
from benchmarks.measure import take_turn

FOLDERS = "pyg_univgnn", "benchmarks", "examples"
OURS = "ours", "KroneckerGNN", "PPGN", "IGN"


@contextmanager
def cases_of(commit: str) -> Iterator[Mapping[str, Case]]:
    """That commit's cases on its own package, imported under other names."""
    command = ["git", "archive", commit, *FOLDERS]
    root = Path(__file__).parents[1]
    archive = subprocess.check_output(command, cwd=root)
    with TemporaryDirectory() as folder, tarfile.open(fileobj=BytesIO(archive)) as files:
        for member in files:
            if member.name.endswith(".py"):
                path = Path(folder, _renamed(member.name))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(_renamed(files.extractfile(member).read().decode()), "utf-8")
        sys.path.append(folder)
        yield import_module("benchmarks_then.cases").CASES


def rows_beside(now: Case, then: Case, rounds: int, device: str) -> Iterator[str]:
    contenders = {}
    for when, case in ("now", now), ("then", then):
        torch.manual_seed(0)
        with torch.device(device):
            ours = {name: each for name, each in case.build().items() if name.startswith(OURS)}
        contenders |= {(name, when): each for name, each in ours.items()}
    for contender in contenders.values():
        contender.step()  # Compiles its kernels.
    # The second of a pair finds the allocator warmed up for it, so they take turns to be first.
    seconds = defaultdict(list)
    for turn in range(rounds):
        ordered = sorted(contenders, key=lambda key: (key[0], (key[1] == "now") == turn % 2))
        for key in ordered:
            seconds[key].append(take_turn(contenders[key].step, device))
    for name in ours:
        new, old = seconds[name, "now"], seconds[name, "then"]
        ratio = median(a / b for a, b in zip(new, old, strict=True))
        times = f"{1000 * median(new):.3g} | {1000 * median(old):.3g}"
        yield f"| {now.title} | {name} | {times} | {ratio:.2f} |"


def _renamed(text: str) -> str:
    return re.sub(rf"\b({'|'.join(FOLDERS)})\b", r"\1_then", text)
