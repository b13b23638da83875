"""Write a release's weights and outputs to tests/saved/, for every later release to load.

python tests/saved_weights.py
"""

from copy import deepcopy
from pathlib import Path

import torch
from helpers import apply, random_batch, randomise
from torch_geometric.nn import MessagePassing

import pyg_univgnn
from pyg_univgnn import GraphTensor

FOLDER = Path(__file__).parent / "saved"

LINKS = ("link", 2), ("link", None)
CASES = [
    ("EquivariantLinear", (6, 2), {}),
    ("EquivariantLinear", (6, 1), {"out_order": 3, "aggr": "sum", "basis": "orbit"}),
    ("EquivariantLinear", (6, 2), {"out_order": 1, "aggr": "max", "bias": False}),
    ("UniversalLayer", (6, 2, 2), {}),
    ("UniversalLayer", (6, (2, 1), 2), {"order": (1, 3), "out_order": 1, "act": "cos"}),
    *(("UniversalConv", (3, 2, 2), {"order": order, "edge_dim": 2}) for order in (1, 3, 4)),
    ("UniversalConv", (3, 2), {"edge_dim": 2}),
    ("UniversalGNN", (3, 2, 2), {"edge_dim": 2}),
    *(
        ("UniversalGNN", (3, 1, 2), {"order": 3, "level": level, "edge_dim": 2})
        for level in ("graph", "edge", "pair")
    ),
    ("KroneckerLayer", (6, 2, 2), {}),
    ("KroneckerLayer", (6, 1, 1), {"orders": (1, 2), "out_order": 2, "aggr": "sum"}),
    ("KroneckerGNN", (3, 4, 2, 2), {"order": 4, "level": "graph", "edge_dim": 2}),
    ("KroneckerGNN", (3, 4, 1), {"level": "edge", "edge_dim": 2}),
    ("KroneckerBlock", (6,), {"order": 4}),
    ("KroneckerBlock", (6,), {"order": 4, "norm": "pair"}),
    ("KroneckerConv", (3, 2), {"pair_channels": 2, "edge_dim": 2}),
    *(
        (
            "KroneckerGNN",
            (3, 2, 2),
            {"level": level, "edge_dim": 2, "hops": hops, "node_channels": 3},
        )
        for level, hops in [("node", 2), ("graph", 1), ("edge", 2), ("graph", None), *LINKS]
    ),
    *(
        ("KroneckerGNN", (3, 2, 2), {"edge_dim": 2, "gated": True, "walk_length": 3} | options)
        for options in [
            {"level": "graph", "hops": 1, "node_channels": 0, "readout": ["sum", "mean"]},
            {"norm": "pair", "pair_dim": 1, "jk": "cat"},
            {"level": "edge", "jk": "lstm"},
        ]
    ),
    ("KroneckerGNN", (3, 2, 2), {"order": 4, "state_order": 3, "edge_dim": 2}),
    ("PPGN", (3, 3, 2, 2), {"edge_dim": 2}),
    ("IGN", (3, 2, 2, 2), {"level": "graph", "edge_dim": 2, "mlp_channels": (4, 3)}),
]


def construct(case):
    return getattr(pyg_univgnn.nn, case["module"])(*case["args"], **case["options"])


@torch.no_grad()
def output(module, inputs):
    dtype = next(module.parameters()).dtype
    if getattr(module, "level", None) == "link":
        pairs = (inputs["batch"][:, None] == inputs["batch"]).nonzero().T
        out = deepcopy(module).eval()(**inputs, edge_label_index=pairs)
    elif getattr(module, "pair_dim", None):
        out = module(**inputs, pair_attr=pyg_univgnn.pair_distances(inputs["x"], inputs["batch"]))
    elif isinstance(module, MessagePassing):
        out = apply(module, **inputs)
    else:
        out = module(GraphTensor.from_pyg(**inputs).to(dtype))
    return out.to_list() if isinstance(out, GraphTensor) else out


def write(path):
    torch.manual_seed(0)
    data = random_batch([5, 0, 1, 3])
    inputs = {name: data[name] for name in ("x", "edge_index", "edge_attr", "edge_weight", "batch")}
    cases = [dict(zip(("module", "args", "options"), case, strict=True)) for case in CASES]
    for case in cases:
        module = randomise(construct(case))
        case.update(state_dict=module.state_dict(), output=output(module, inputs))
    with path.open("xb") as file:  # A release's file is never rewritten.
        torch.save({"inputs": inputs, "cases": cases}, file)


if __name__ == "__main__":
    write(FOLDER / f"{pyg_univgnn.__version__}.pt")
