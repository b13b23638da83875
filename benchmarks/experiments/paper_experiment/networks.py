"""The paper's one-layer networks, and several of them side by side in one layer."""

from collections.abc import Sequence

import torch

from pyg_univgnn.nn import UniversalLayer

OUT_ORDERS = {"invariant": 0, "equivariant": 1}
NORMALISATIONS = {"paper": {"aggr": "sum", "basis": "orbit"}, "default": {}}


def network(task: str, order: int, normalisation: str, width: int, seed: int) -> UniversalLayer:
    torch.manual_seed(seed)
    layer = _layer(task, order, normalisation, width, 1)
    if normalisation == "paper":
        for linear in (layer.lift[str(order)], layer.project[str(order)]):
            torch.nn.init.normal_(
                linear.weight, std=(width * 10**order * len(linear.weight)) ** -0.5
            )
    return layer


@torch.no_grad()
def side_by_side(
    task: str, order: int, normalisation: str, widths: Sequence[int], seed: int, device: str
) -> UniversalLayer:
    """One layer whose output channel c is the network of ``widths[c]``.

    Hidden channels never meet and Adam treats each weight alone, so with H kept block-diagonal each
    network trains as it would by itself, and they share the fixed cost of a step.
    """
    joint, key = _layer(task, order, normalisation, sum(widths), len(widths)), str(order)
    parts = [network(task, order, normalisation, width, seed) for width in widths]
    joint.lift[key].weight.copy_(torch.cat([part.lift[key].weight for part in parts], dim=2))
    blocks = torch.block_diag(*(torch.ones(width, 1) for width in widths))
    weights = torch.cat([part.project[key].weight for part in parts], dim=1)
    joint.project[key].weight.copy_(weights * blocks)
    joint.to(device).project[key].weight.register_hook(blocks.to(device).mul)
    return joint


def _layer(task: str, order: int, normalisation: str, width: int, outputs: int) -> UniversalLayer:
    options = NORMALISATIONS[normalisation]
    return UniversalLayer(1, width, outputs, order=order, out_order=OUT_ORDERS[task], **options)
