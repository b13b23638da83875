"""Write users' subclasses of ``KroneckerGNN`` to tests/pickled/, for every later release to open.

python -c "import pickled_subclasses; pickled_subclasses.write()"
"""

from pathlib import Path

import torch

import pyg_univgnn
from pyg_univgnn.nn import KroneckerGNN

CASES = [
    ("mlp", {"level": "graph", "jk": "max", "readout": "mean"}),
    ("head", {"level": "graph", "jk": "cat"}),
    ("features", {"hops": 1}),
    ("readout", {}),
    ("lin_hidden", {"hops": 1}),
    ("lin_out", {"level": "link"}),
]


class WithOwnLayer(KroneckerGNN):
    def __init__(self, name, options):
        super().__init__(2, 2, 2, 3, **options)
        self.own_name = name
        self.add_module(name, torch.nn.Linear(3, 3))

    def forward(self, x, edge_index):
        links = {"edge_label_index": edge_index} if self.level == "link" else {}
        return self.get_submodule(self.own_name)(super().forward(x, edge_index, **links))


def write():
    torch.manual_seed(0)
    inputs = {"x": torch.randn(3, 2), "edge_index": torch.tensor([[0, 1], [1, 2]])}
    models = [WithOwnLayer(*case).eval() for case in CASES]
    cases = [(model, list(model.parameters()), model(**inputs).detach()) for model in models]
    path = Path(__file__).parent / "pickled" / f"subclasses-{pyg_univgnn.__version__}.pt"
    with path.open("xb") as file:  # A release's file is never rewritten.
        torch.save({"inputs": inputs, "cases": cases}, file)
