"""Our contenders as an earlier commit ran them, to be timed in the same process."""

import re
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.measure import Contenders
from benchmarks.targets import Case

FOLDERS = "pyg_univgnn", "benchmarks", "examples"

Earlier = Callable[[str, Contenders], Contenders]
"""From a case's name and its contenders, their counterparts."""


@contextmanager
def earlier_version(commit: str, root: Path) -> Iterator[Earlier]:
    """Imports that commit's package and cases under other names. ``root`` holds the data sets."""
    command = ["git", "archive", commit, *FOLDERS]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        raise SystemExit(f"cannot read the commit {commit!r}: {archive.stderr.decode().strip()}")
    with TemporaryDirectory() as folder, tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        for member in files:
            if member.name.endswith(".py"):
                path = Path(folder, _renamed(member.name))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(_renamed(files.extractfile(member).read().decode()), "utf-8")
        sys.path.append(folder)
        try:
            cases = import_module("benchmarks_then.cases").CASES
            if find_spec("benchmarks_then.zinc"):
                cases = cases | import_module("benchmarks_then.zinc").zinc_cases(root)
            yield partial(counterparts, "pyg_univgnn_then", cases)
        finally:
            sys.path.remove(folder)


def counterparts(
    package: str, cases: Mapping[str, Case], case: str, contenders: Contenders
) -> Contenders:
    """Today's models are rebuilt in that package. The rest come from its case of the same name."""
    ours = {name: each for name, each in contenders.items() if each.role == "ours"}
    found = {}
    if case in cases and not all(each.rebuild for each in ours.values()):
        torch.manual_seed(0)
        built = cases[case].build()
        found = {
            name: ours[name]._replace(step=built[name].step, comparable=None)
            for name in ours
            if name in built
        }
    for name, each in ours.items():
        if each.rebuild and (rebuilt := each.rebuild(import_module(f"{package}.nn"))):
            found[name] = rebuilt
    version = ".".join(import_module(package).__version__.split(".")[:2])
    return {
        f"{name}, version {version}": each._replace(role="earlier", of=(name,))
        for name, each in found.items()
    }


def _renamed(text: str) -> str:
    return re.sub(rf"\b({'|'.join(FOLDERS)})\b", r"\1_then", text)
