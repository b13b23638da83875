"""Let PyG's explainers work on a module that never calls ``propagate``."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from inspect import signature
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import get_embeddings

from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn.nn import _refusals
from pyg_univgnn.nn._part import Part


class Explainable(Part, MessagePassing):  # type: ignore[misc]
    """Applies an explainer's mask to the input's edges, and shows it a row for each node."""

    level: str
    explain_message: Callable[..., Tensor]
    _node_hooks: dict[int, Callable[..., Any]] | None = None

    def register_forward_hook(self, hook: Callable[..., Any], **options: Any) -> RemovableHandle:
        """PyG's ``get_embeddings``, and so ``PGExplainer``, expects a row for each node from every
        ``MessagePassing``. At the other levels, its hook therefore gets the nodes' last states.
        """
        if self.level == "node" or getattr(hook, "__module__", "") != get_embeddings.__module__:
            return super().register_forward_hook(hook, **options)
        self._node_hooks = self._node_hooks or OrderedDict()
        handle = RemovableHandle(self._node_hooks)
        self._node_hooks[handle.id] = hook
        return handle

    def _mask_edges(self, inputs: SparseBatch) -> SparseBatch:
        weight, copies = inputs.edge_weight, 1 if inputs.num_targets is None else 2
        ones = weight.new_ones(weight.size(0) // copies, 1)
        mask = self.explain_message(ones, inputs.x.size(-2)).to(weight.dtype).repeat(copies, 1)
        weight, attr = weight * mask.squeeze(1), inputs.edge_attr * mask
        return replace(inputs, edge_weight=weight, edge_attr=attr, is_weighted=True)

    @MessagePassing.explain.setter  # type: ignore[untyped-decorator]
    def explain(self, explain: bool | None) -> None:
        if explain and "x_j" in signature(self.explain_message).parameters:
            del self.explain_message  # It is the explainer's, and no later call would run with it.
            raise TypeError(
                f"{type(self).__name__} has no messages for GraphMaskExplainer; use GNNExplainer"
            )
        MessagePassing.explain.fset(self, explain)


for _step in set(_refusals.MESSAGE_STEPS) - {"update"}:
    for _hook in "forward_pre_hook", "forward_hook":
        setattr(Explainable, f"register_{_step}_{_hook}", _refusals.refuse_message_hook)
