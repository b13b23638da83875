"""PPGN's block as a user would write it, in the public operators."""

from torch.nn import Linear, Module, ModuleList, ReLU, Sequential

from pyg_univgnn import GraphTensor, cat, fused


class UsersBlock(Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.factors = ModuleList(
            Sequential(Linear(width, width), ReLU(), Linear(width, width), ReLU()) for _ in range(2)
        )
        self.skip = Linear(2 * width, width)

    @fused
    def forward(self, x: GraphTensor) -> GraphTensor:
        a, b = (x.apply(mlp) for mlp in self.factors)
        return cat([x, a @ b]).apply(self.skip)
