"""Check the integer categories of nodes or edges, and write them as one-hot vectors."""

import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Cost
from pyg_univgnn._algebra.limits import check_cost
from pyg_univgnn._batch.arguments import check_features, require
from pyg_univgnn._batch.memory import gauge_of
from pyg_univgnn._batch.tracing import is_traced


def one_hot_columns(value: object, sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return the one-hot vectors of all columns side by side. ``sizes`` counts their categories."""
    ids = check_features("the input of Categories", value, None, "node or edge", stacked=True)
    is_eager = not is_traced()
    if is_eager and not ids.size(-2):  # The features of no edges have often lost their width.
        ids = ids.new_empty(*ids.shape[:-1], len(sizes))
    if ids.size(-1) != len(sizes):
        raise ValueError(
            f"Categories({list(sizes)}) reads {len(sizes)} columns of ids, but got {ids.size(-1)}; "
            f"for features that are already one-hot, give the model their width instead"
        )

    whole, bounds = ids.long(), torch.tensor(sizes, device=ids.device)
    is_wrong = (whole != ids) | (whole < 0) | (whole >= bounds)
    if not is_eager:
        require(~is_wrong.any(), "Categories got an id that is none of its categories")
    elif is_wrong.any():
        *_, column = place = is_wrong.nonzero()[0].tolist()
        raise ValueError(
            f"Categories({list(sizes)}) got {ids[tuple(place)].item()} in column {column}, "
            f"expected a whole number from 0 to {sizes[column] - 1}. An explainer that masks "
            f"features needs a model that is given the output of Categories"
        )
    else:
        cost = Cost(ids.shape[:-1].numel() * sum(sizes) * dtype.itemsize)
        advice = "look so many categories up in a torch.nn.Embedding"
        check_cost(cost, "the output of Categories", advice=advice, gauge=gauge_of(ids.device))

    places = whole + (bounds.cumsum(0) - bounds)
    return ids.new_zeros(*ids.shape[:-1], sum(sizes), dtype=dtype).scatter(-1, places, 1)
