"""Weights that any release saved, in another process, still load and give the same outputs."""

import pytest
import torch
from saved_weights import FOLDER, construct, output
from torch.testing import assert_close

from pyg_univgnn import nn

RELEASES = {path.stem: torch.load(path, weights_only=True) for path in FOLDER.glob("*.pt")}
CASES = [
    pytest.param(case, saved["inputs"], id=f"{version}-{case['module']}")
    for version, saved in sorted(RELEASES.items())
    for case in saved["cases"]
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("case", "inputs"), CASES)
def test_saved_weights_give_the_saved_output(case, inputs, lazy, dtype, tolerance):
    lazy = lazy and case["module"] != "KroneckerBlock"  # Its one width is also the output's.
    module = construct(case | {"args": (-1, *case["args"][1:])} if lazy else case).to(dtype)
    module.load_state_dict(case["state_dict"])
    assert_close(
        output(module, inputs), case["output"], rtol=tolerance, atol=tolerance, check_dtype=False
    )


def test_every_public_module_has_saved_weights():
    public = {getattr(nn, name) for name in nn.__all__ if hasattr(getattr(nn, name), "state_dict")}
    models = [construct(case) for saved in RELEASES.values() for case in saved["cases"]]
    if set(RELEASES) == {"0.4.0", "0.9.0"}:
        # The next release is the first to have these.
        public -= {nn.WithPairs, nn.Categories, nn.SumMeanMax, nn.Symmetric}
    assert public <= {type(part) for model in models for part in model.modules()}
