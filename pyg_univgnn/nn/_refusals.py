"""Errors for the tools and settings that our modules cannot honour, and that would fail obscurely.

A module on PyG's arguments is a ``MessagePassing``, because PyG's explainers and ``to_hetero`` find
layers by that class. But it never calls ``propagate``, so it must refuse whatever only acts there.
"""

import inspect
from typing import Any, NoReturn

import torch
from torch.fx import Proxy
from torch.nn import Module
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.models.basic_gnn import BasicGNN

MESSAGE_STEPS = (
    "propagate",
    "message",
    "aggregate",
    "update",
    "message_and_aggregate",
    "edge_update",
)

_SETTINGS = {"flow": "source_to_target", "aggr": None, "aggr_module": None, "node_dim": -2}
_BASIC_FORWARD = BasicGNN.forward.__code__
_BASIC_INFERENCE = inspect.unwrap(BasicGNN.inference_per_layer).__code__


def refuse_proxy(module: Module, argument: object) -> None:
    if isinstance(argument, Proxy):
        raise TypeError(
            f"{type(module).__name__} cannot be traced by torch.fx, which to_hetero applies to the "
            f"module that it is given. Give to_hetero a module of your own that calls this one, or "
            f"PyG's Sequential; give torch.fx a Tracer whose is_leaf_module is true of it"
        )


def refuse_one_hop(module: Module, edge_index: object) -> None:
    """Raise an error if a ``BasicGNN`` is calling with only the last hop of the nodes' edges.

    Nothing in the arguments tells such a graph from a whole one, so this looks at the caller. A
    usual training step skips that: ``inference`` has no gradients, and trimming slices the edges.
    """
    if torch.compiler.is_dynamo_compiling():
        return
    is_list = type(edge_index) is torch.Tensor and edge_index.layout == torch.strided
    if is_list and torch.is_grad_enabled() and edge_index.is_contiguous():  # type: ignore[attr-defined]
        return
    frame = inspect.currentframe()
    for _ in range(16):  # Enough for torch's own frames, and for a wrapper or two.
        if frame is None or (frame := frame.f_back) is None:
            return
        is_trimmed = frame.f_code is _BASIC_FORWARD and frame.f_locals["num_sampled_nodes_per_hop"]
        if is_trimmed or frame.f_code is _BASIC_INFERENCE:
            raise NotImplementedError(
                f"{'trim_to_layer' if is_trimmed else 'inference'} gives each layer only one hop "
                f"of edges, but {type(module).__name__} reads the cycles beyond it, and would give "
                f"another result. Call the model on whole samples, without "
                f"num_sampled_nodes_per_hop, or on the whole graph"
            )


def refuse_script(module: Module) -> NoReturn:
    """Serves as a module's ``__prepare_scriptable__``."""
    raise TypeError(
        f"torch.jit.script cannot compile {type(module).__name__}, whose operators run in "
        f"Python. Use torch.compile or torch.export, or save its state_dict with torch.save"
    )


def refuse_message_hook(module: Module, hook: Any) -> NoReturn:
    raise TypeError(
        f"{type(module).__name__} has no messages for a hook to see; use a forward hook. In place "
        f"of to_hetero_with_bases use to_hetero, and in place of AttentionExplainer GNNExplainer"
    )


def refuse_ignored(module: Module, name: str, value: Any) -> None:
    """Raise an error if this attribute would change how PyG passes messages."""
    if name in _SETTINGS and value != _SETTINGS[name]:
        advice = "; to reverse the edges, pass edge_index.flip(0)" if name == "flow" else ""
        raise ValueError(
            f"{name} is set to {value!r}, but {type(module).__name__} passes no messages through "
            f"PyG, and would ignore that{advice}"
        )
    if name in MESSAGE_STEPS:
        # PyG itself replaces propagate, by a function from a module that it generates.
        home = getattr(value, "__module__", None) or ""
        if home != MessagePassing.__module__ and not home.endswith("_propagate"):
            raise TypeError(
                f"{type(module).__name__} has its own {name}, which would never be called: this "
                f"layer passes no messages through PyG. Override forward, or add a layer beside it"
            )
