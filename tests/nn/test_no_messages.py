"""What ``MessagePassing`` offers either acts or is refused."""

import pytest
from subjects import construct
from torch_geometric.nn import MessagePassing

from pyg_univgnn.nn import KroneckerConv, UniversalConv

some_kinds = pytest.mark.parametrize("kind", ["conv-2", "local-conv", "graph", "local-3-node"])
HOOKS = [name for name in vars(MessagePassing) if name.startswith("register_")]
STEPS = ["message", "aggregate", "update", "message_and_aggregate", "edge_update", "propagate"]


@some_kinds
@pytest.mark.parametrize(
    ("name", "value"),
    [("flow", "target_to_source"), ("aggr", "max"), ("aggr_module", sum), ("node_dim", 0)],
)
def test_settings(kind, name, value):
    module = construct(kind)
    setattr(module, name, getattr(module, name))
    with pytest.raises(ValueError, match=f"^{name} is set to"):
        setattr(module, name, value)


@some_kinds
def test_every_hook_of_pygs(kind):
    assert len(HOOKS) >= 10
    for name in HOOKS:
        with pytest.raises(TypeError, match="no messages for a hook"):
            getattr(construct(kind), name)(print)


@pytest.mark.parametrize("base", [KroneckerConv, UniversalConv])
@pytest.mark.parametrize("name", STEPS)
def test_steps_of_a_subclass_a_mixin_or_an_instance(base, name):
    step = {name: lambda self, x_j: 2 * x_j}
    for cls in type("Own", (base,), step), type("Mixed", (type("Mixin", (), step), base), {}):
        with pytest.raises(TypeError, match=f"its own {name}"):
            cls(3, 3)
    with pytest.raises(TypeError, match=f"its own {name}"):
        setattr(base(3, 3), name, lambda x_j: x_j)


def test_other_subclasses_and_pygs_own_switches_work():
    conv = type("Own", (KroneckerConv,), {})(3, 3)
    conv.explain = True
    conv.explain = False
    conv.decomposed_layers = 2
    assert conv.decomposed_layers == 2
