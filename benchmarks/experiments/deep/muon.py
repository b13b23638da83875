"""Muon (Jordan et al., 2024), for many small matrices.

``torch.optim.Muon`` takes them one at a time, and in bfloat16, which many CPUs lack.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.95


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with every singular value of a step set near to 1."""

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            matrices, lr = group["params"], group["lr"]
            grads = torch.stack([matrix.grad for matrix in matrices])
            mean = self.state[matrices[0]].setdefault("mean", torch.zeros_like(grads))
            mean.lerp_(grads, 1 - MOMENTUM)
            steps = orthogonalise(grads.lerp(mean, MOMENTUM))
            scale = max(steps.size(1) / steps.size(2), 1) ** 0.5
            torch._foreach_mul_(matrices, 1 - lr * group["weight_decay"])
            torch._foreach_add_(matrices, steps.unbind(), alpha=-lr * scale)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps on ``[count, rows, columns]``, with Jordan et al.'s polynomial."""
    if matrices.size(1) > matrices.size(2):
        return orthogonalise(matrices.mT).mT
    matrices = torch.nn.functional.normalize(matrices, dim=(1, 2))
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315)
        matrices = matrices.baddbmm(polynomial, matrices, beta=3.4445)
    return matrices
