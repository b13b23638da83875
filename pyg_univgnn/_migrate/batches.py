"""Open the batches that version 0.9 prepared, and the graphs of a pickled ``GraphTensor``."""

from typing import Any

import torch

from pyg_univgnn._batch import graphs, prepared


class PreparedStorage:
    """Makes today's storage, which has the same state, under the name that version 0.9 saved."""

    __module__ = "pyg_univgnn.data.prepared"

    def __new__(cls) -> Any:
        return prepared.PreparedStorage.__new__(prepared.PreparedStorage)


class Graphs(graphs.Graphs):
    """Becomes today's class. Neither release saved ``assumed``, and 0.4 saved ``sizes``."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        batch_size = len(state["sizes"]) if "sizes" in state else state["batch_size"]
        super().__setstate__({"assumed": (False, None), "batch_size": batch_size} | state)
        self.__class__ = graphs.Graphs  # type: ignore[assignment]


def allow_safe_loading() -> None:
    """Let ``torch.load(weights_only=True)`` open a graph that version 0.9 prepared."""
    torch.serialization.add_safe_globals([PreparedStorage])
