"""The main rows of the benchmark, as tests, so that each one's crash or mismatch is its own."""

from argparse import Namespace

import pytest
from device_cases import DEVICE, IS_REHEARSAL

from benchmarks.cases import CASES
from benchmarks.command import run
from benchmarks.contenders import HAS_PELICAN
from benchmarks.gpu_check.stage import ROOT
from benchmarks.zinc import zinc_cases
from pyg_univgnn import set_backend
from pyg_univgnn._kernels.triton import OLDEST

ROWS = {
    "zinc-prepared-dense": ["auto", "triton"],
    "zinc-prepared-local": ["auto", "triton"],
    "zinc-convs-128": ["auto", "triton"],
    "hidden-node": ["auto", "triton"],
    "linear-molecules": ["auto"],
    "zinc-dense-128": ["auto", "triton"],
    "zinc-recommended": ["auto", "triton"],
    "deep-single": ["auto", "triton"],
    "order-4": ["auto"],
    "model-molecules": ["auto", "triton"],
}
"""Each case's back ends, with the most important case first. On CUDA, "torch" is "auto"."""


@pytest.mark.parametrize(
    ("case", "backend"), [(case, backend) for case in ROWS for backend in ROWS[case]]
)
def test_row(case: str, backend: str) -> None:
    if backend == "triton":
        pytest.importorskip("triton", OLDEST)
        if IS_REHEARSAL:
            pytest.skip("Triton's interpreter is too slow for the benchmark's graphs")
    if case.startswith("linear") and not HAS_PELICAN:
        print("The peer pelican-lite is absent; it comes with the extra [bench].\n")
    chosen = (CASES | zinc_cases(ROOT / "data"))[case]
    with set_backend(backend):
        run({case: chosen}, Namespace(device=DEVICE.type, rounds=1 if IS_REHEARSAL else 5))
