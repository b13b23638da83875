"""Refuse the parts of ``MessagePassing`` that would otherwise be ignored."""

from inspect import signature
from typing import Any, NoReturn

from torch_geometric.nn import MessagePassing

_SETTINGS = {"flow": "source_to_target", "aggr": None, "aggr_module": None, "node_dim": -2}
_STEPS = "message", "aggregate", "update", "message_and_aggregate", "edge_update"


def _refuse_hook(module: MessagePassing, hook: Any) -> NoReturn:
    raise TypeError(
        f"{type(module).__name__} has no messages for a hook to see; use a forward hook. In place "
        f"of to_hetero_with_bases use to_hetero, and in place of AttentionExplainer GNNExplainer"
    )


class NoMessages(MessagePassing):  # type: ignore[misc]
    """Never calls ``propagate``. PyG's explainers and ``to_hetero`` find it by its base class."""

    register_propagate_forward_pre_hook = register_propagate_forward_hook = _refuse_hook
    register_message_forward_pre_hook = register_message_forward_hook = _refuse_hook
    register_aggregate_forward_pre_hook = register_aggregate_forward_hook = _refuse_hook
    register_message_and_aggregate_forward_pre_hook = _refuse_hook
    register_message_and_aggregate_forward_hook = _refuse_hook
    register_edge_update_forward_pre_hook = register_edge_update_forward_hook = _refuse_hook

    def __init__(self) -> None:
        for name in *_STEPS, "propagate":
            self._check_step(name, getattr(type(self), name))
        super().__init__(aggr=None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and value != _SETTINGS[name]:
            advice = "; to reverse the edges, pass edge_index.flip(0)" if name == "flow" else ""
            raise ValueError(
                f"{name} is set to {value!r}, but {type(self).__name__} passes no messages through "
                f"PyG, and would ignore that{advice}"
            )
        if name in _STEPS or name == "propagate":
            self._check_step(name, value)
        super().__setattr__(name, value)

    @MessagePassing.explain.setter  # type: ignore[untyped-decorator]
    def explain(self, explain: bool | None) -> None:
        if explain and "x_j" in signature(self.explain_message).parameters:
            del self.explain_message  # The explainer's own, with which no later call would run.
            raise TypeError(
                f"{type(self).__name__} has no messages for GraphMaskExplainer; use GNNExplainer"
            )
        MessagePassing.explain.fset(self, explain)

    def _check_step(self, name: str, method: Any) -> None:
        """PyG itself replaces ``propagate``, by a function from a module that it generates."""
        home = getattr(method, "__module__", None) or ""
        if home != MessagePassing.__module__ and not home.endswith("_propagate"):
            raise TypeError(
                f"{type(self).__name__} has its own {name}, which would never be called: this "
                f"layer passes no messages through PyG. Override forward, or add a layer beside it"
            )
