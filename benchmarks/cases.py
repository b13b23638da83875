"""What is compared, on which graphs, and the targets."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Module, ReLU, Sequential

from benchmarks import padded
from benchmarks.basis_tensors import stored_entries
from benchmarks.contenders import (
    HAS_PELICAN,
    by_size,
    deep_contenders,
    forget_tables,
    fresh_batches,
    packed,
    paper,
    pelican,
    products_of,
    row_wise,
    stored,
)
from benchmarks.experiments.conv_net import ConvNet
from benchmarks.floors import Product, matrix_products, record_products, sigmoid_pass
from benchmarks.measure import Contender
from benchmarks.padded_kronecker import kronecker_gnn
from benchmarks.users_block import UsersBlock
from benchmarks.workloads import MEDIUM, PAPER, dense_graphs, molecules, proteins, sparse_batch
from pyg_univgnn import GraphTensor, einsum
from pyg_univgnn.nn import (
    PPGN,
    EquivariantLinear,
    KroneckerGNN,
    KroneckerLayer,
    UniversalGNN,
    UniversalLayer,
)

Contenders = dict[str, Contender]
Formula = Callable[[Mapping[str, float]], float]

PAPER_ENTRIES = 2**28
"""The paper's method runs where its basis tensors take at most a gigabyte."""


class Target(NamedTuple):
    """A figure and its bound, from each contender's seconds in one round or from its peak MB."""

    text: str
    quantity: Literal["time", "memory"]
    figure: Formula
    relation: Literal["at most", "at least"]
    bound: Formula
    device: str | None = None
    """The only type of device on which it counts."""


class Case(NamedTuple):
    title: str
    build: Callable[[], Contenders]
    targets: Sequence[Target] = ()


def at_most(times: float, *others: str) -> Target:
    def figure(seconds: Mapping[str, float]) -> float:
        return seconds["ours"] / sum(seconds[name] for name in others)

    return Target(f"ours / {' + '.join(others)}", "time", figure, "at most", lambda _: times)


def faster(times: float, other: str) -> Target:
    return Target(
        f"{other} / ours", "time", lambda s: s[other] / s["ours"], "at least", lambda _: times
    )


def under(megabytes: float, name: str = "ours") -> Target:
    return Target(f"peak MB, {name}", "memory", lambda mb: mb[name], "at most", lambda _: megabytes)


GROWTH = [
    Target(
        f"growth in {quantity}",
        quantity,
        lambda value: value["ours, 10x"] / value["ours"],
        "at most",
        lambda value: max(1.5 * value["Linear + ReLU, 10x"] / value["Linear + ReLU"], 15),
    )
    for quantity in ("time", "memory")
]


def _beside_parts(layer: Module, sizes: Sequence[int]) -> Contenders:
    """For work that padded tensors would not fit."""
    graphs = dense_graphs(sizes, layer.in_channels)
    return {"ours": packed(layer, graphs), "by size": by_size(layer, graphs)}


def _same_function(
    layer: EquivariantLinear | UniversalLayer, graphs: Sequence[Tensor]
) -> Contenders:
    rivals = {"ours": packed, "padded": stored, "by size": by_size}
    contenders = {name: rival(layer, graphs) for name, rival in rivals.items()}
    if stored_entries(layer, list(map(len, graphs))) <= PAPER_ENTRIES:
        contenders["paper"] = paper(layer, graphs)
    return contenders


def _on_pairs(sizes: Sequence[int], width: int, layers: int) -> Contender:
    """The floor of a model that has no ``Linear`` on its pairs: one product in each layer."""
    return matrix_products([Product(sum(n**2 for n in sizes), width, width)] * layers)


def named(name: str, contenders: Contenders) -> Contenders:
    """So that several of ours, each with its floor and peers, can share a case."""
    return {
        name if key == "ours" else f"{key} of {name}": each._replace(of=(name,))
        for key, each in contenders.items()
    }


def linear(sizes: Sequence[int], channels: int) -> Contenders:
    layer, graphs = EquivariantLinear(channels, channels), dense_graphs(sizes, channels)
    return {
        **_same_function(layer, graphs),
        **({"pelican-lite": pelican(layer, graphs)} if HAS_PELICAN else {}),
        "Linear": row_wise(Linear(channels, channels), sizes, channels),
    }


def hidden(sizes: Sequence[int], out_order: int = 0, act: str = "sigmoid") -> Contenders:
    layer = UniversalLayer(4, 32, 4, order=3, out_order=out_order, act=act)
    return {
        **_same_function(layer, dense_graphs(sizes, 4)),
        "sigmoid pass": sigmoid_pass(32 * sum(n**3 for n in sizes)),
    }


def single(n: int, order: int, width: int) -> Contenders:
    return {
        **_beside_parts(UniversalLayer(4, width, 4, order=order), [n]),
        "sigmoid pass": sigmoid_pass(width * n**order),
    }


def kronecker(n: int, width: int) -> Contenders:
    layer = KroneckerLayer(width, width, width, orders=(2, 2), out_order=2)
    return {**_beside_parts(layer, [n]), "Linear": row_wise(Linear(width, width), [n], width)}


def _of_order(order: int, sizes: Sequence[int]) -> Contenders:
    """The layer of the other cases."""
    layer = EquivariantLinear(64, 64) if order == 2 else UniversalLayer(4, 32, 4, order=order)
    return _beside_parts(layer, sizes)


def tenfold(order: int) -> Contenders:
    sizes, width = molecules(100), 64 if order == 2 else 32
    plain = Sequential(Linear(width, width), ReLU())
    return {
        **_of_order(order, sizes),
        **named("ours, 10x", _of_order(order, sizes * 10)),
        "Linear + ReLU": row_wise(plain, sizes, width),
        "Linear + ReLU, 10x": row_wise(plain, sizes * 10, width)._replace(of=("ours, 10x",)),
    }


def outlier(order: int) -> Contenders:
    small = molecules(64)
    return {
        **_of_order(order, [*small, 200]),
        "small alone": Contender(_of_order(order, small)["ours"].step, role="floor"),
        "large alone": Contender(_of_order(order, [200])["ours"].step, role="floor"),
    }


def paper_model(draw: Callable[[int], Sequence[int]], order: int) -> Contenders:
    model = UniversalGNN(8, 32, 1, order=order, level="graph")
    batches = [sparse_batch(draw(seed), 8) for seed in range(4)]
    peer = fresh_batches(model, batches, partial(padded.universal_gnn, model))
    return {
        "ours": fresh_batches(model, batches),
        "padded": peer._replace(role="peer"),
        "sigmoid pass": sigmoid_pass(32 * sum(n**order for seed in range(4) for n in draw(seed))),
    }


def conv_model(draw: Callable[[int], Sequence[int]]) -> Contenders:
    batches = [sparse_batch(draw(seed), 8) for seed in range(4)]
    ours = {"ours, order 2": 2, "ours, order 3": 3}

    def step(order: int | None) -> Callable[[], list[Tensor]]:
        return fresh_batches(ConvNet(8, 32, 1, order, "graph"), batches).step

    floor = _on_pairs([n for seed in range(4) for n in draw(seed)], 32, 3)
    return {
        **{name: Contender(step(order)) for name, order in ours.items()},
        "GINConv": Contender(step(None), role="peer", of=tuple(ours)),
        "matrix products": floor._replace(of=tuple(ours)),
    }


def deep_models(batch_sizes: Sequence[Sequence[int]]) -> Contenders:
    batches = [sparse_batch(sizes, 8) for sizes in batch_sizes]

    def make(model: str, nn: ModuleType, **options: int) -> Module:
        return getattr(nn, model)(8, 32, 4, 1, level="graph", **options)

    models = {
        f"KroneckerGNN, order {k}": deep_contenders(
            partial(make, "KroneckerGNN", order=k), batches, kronecker_gnn
        )
        for k in (3, 4)
    }
    models["PPGN"] = deep_contenders(partial(make, "PPGN"), batches, padded.ppgn)
    models["IGN"] = deep_contenders(partial(make, "IGN"), batches, padded.ign)
    models["IGN"]["matrix products"] = _on_pairs([n for each in batch_sizes for n in each], 32, 4)
    return {key: each for name in models for key, each in named(name, models[name]).items()}


def recomputed(sizes: Sequence[int], **options: Any) -> Contenders:
    ours, plain = (KroneckerGNN(8, 32, 8, 1, ckpt_grad=on, **options) for on in (True, False))
    plain.load_state_dict(ours.state_dict())
    batches = [sparse_batch(sizes, 8)]
    floor = matrix_products(record_products(plain, fresh_batches(plain, batches).step))
    fresh_batches(ours, [sparse_batch([3], 8)]).step()  # torch imports much for a first checkpoint.
    return {
        "ours": fresh_batches(ours, batches),
        "stored": fresh_batches(plain, batches)._replace(role="peer"),
        "matrix products": floor,
    }


RECOMPUTED = [
    Target(
        "ours / stored", "memory", lambda mb: mb["ours"] / mb["stored"], "at most", lambda _: 1 / 3
    )
]


def ppgn_block(sizes: Sequence[int], width: int) -> Contenders:
    ours, users = PPGN(1, width, 2).blocks[1], UsersBlock(width)
    users.load_state_dict(ours.state_dict())
    graphs = dense_graphs(sizes, width)
    return {
        "ours": packed(ours, graphs),
        "a user's": packed(users, graphs)._replace(role="peer"),
        "matrix products": matrix_products(record_products(users, packed(users, graphs).step)),
    }


def triples(n: int, width: int) -> Contenders:
    dense = [torch.randn(n, n, n, width, requires_grad=True) for _ in range(3)]
    ours = [GraphTensor.from_list([each]) for each in dense]

    def step(out: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
        return [each.flatten() for each in (out, *torch.autograd.grad(out, leaves, out.detach()))]

    return {
        "ours": Contender(
            lambda: step(einsum("ljk,ilk,ijl->ijk", *ours).values, [t.values for t in ours]), list
        ),
        "torch.einsum": Contender(
            lambda: step(torch.einsum("ljkc,ilkc,ijlc->ijkc", *dense), dense), list, "peer"
        ),
        "matrix products": matrix_products([Product(width * n**2, n, n)]),
    }


def triples_inference(n: int) -> Contenders:
    ours, on_pairs = (
        KroneckerGNN(8, 8, 4, 1, order=4, state_order=k, level="graph") for k in (3, 2)
    )
    data = sparse_batch([n], 8)

    def step(model: Module) -> Callable[[], list[Tensor]]:
        return torch.no_grad()(lambda: [model(data.x, data.edge_index)])

    floor = products_of(ours, [data], trains=False)
    for model in ours, on_pairs:  # Loading the kernels would count as memory.
        step(model)()
    forget_tables()
    return {
        "ours": Contender(step(ours)),
        "a state on pairs": Contender(step(on_pairs), role="peer"),
        "matrix products": floor,
    }


CASES = {
    "triples-product": Case(
        "the product on triples, one graph of 40, 16 channels",
        partial(triples, 40, 16),
        [faster(3, "torch.einsum")],
    ),
    "triples-memory": Case(
        "four blocks on triples, one graph of 100, width 8, inference",
        partial(triples_inference, 100),
        [under(1000)],
    ),
    "linear-molecules": Case(
        "2 → 2, 100 molecules, 64 channels",
        partial(linear, molecules(100), 64),
        [faster(15, "pelican-lite"), at_most(4, "Linear")],
    ),
    "linear-tiny": Case(
        "2 → 2, 32 graphs of 5 and 10 nodes, 64 channels",
        partial(linear, PAPER, 64),
        [faster(5, "pelican-lite")],
    ),
    "linear-proteins": Case("2 → 2, 32 proteins, 32 channels", partial(linear, proteins(32), 32)),
    "linear-single": Case("2 → 2, one graph of 300, 32 channels", partial(linear, [300], 32)),
    **{
        f"hidden-{level}": Case(
            f"order 3, 8 graphs of 50 to 90, {level} outputs",
            partial(hidden, MEDIUM, out_order),
            [at_most(bound, "sigmoid pass")],
        )
        for out_order, (level, bound) in enumerate([("graph", 4), ("node", 2.2), ("pair", 3.5)])
    },
    "hidden-relu": Case(
        "order 3, the same 8, ReLU, node outputs", partial(hidden, MEDIUM, 1, "relu")
    ),
    "hidden-molecules": Case("order 3, 100 molecules", partial(hidden, molecules(100))),
    "hidden-tiny": Case(
        "order 3, 32 graphs of 5 and 10 nodes, node outputs", partial(hidden, PAPER, 1)
    ),
    "single-3": Case("order 3, one graph of 260", partial(single, 260, 3, 32), [under(600)]),
    "single-4": Case(
        "order 4, one graph of 76, width 16", partial(single, 76, 4, 16), [under(600)]
    ),
    "kronecker": Case(
        "(2, 2) → 2, one graph of 100, width 8", partial(kronecker, 100, 8), [under(1000)]
    ),
    **{
        f"tenfold-{order}": Case(
            f"{name}, 100 and 1,000 molecules", partial(tenfold, order), GROWTH
        )
        for order, name in [(2, "2 → 2"), (3, "order 3")]
    },
    **{
        f"outlier-{order}": Case(
            f"{name}, 64 molecules and a graph of 200",
            partial(outlier, order),
            [at_most(2.5, "small alone", "large alone")],
        )
        for order, name in [(2, "2 → 2"), (3, "order 3")]
    },
    "model-molecules": Case(
        "UniversalGNN, order 3, 4 batches of 32 molecules",
        partial(paper_model, partial(molecules, 32), 3),
    ),
    "model-proteins": Case(
        "UniversalGNN, order 2, 4 batches of 32 proteins",
        partial(paper_model, partial(proteins, 32), 2),
    ),
    "convs-molecules": Case(
        "three convolutions, 4 batches of 32 molecules", partial(conv_model, partial(molecules, 32))
    ),
    "convs-proteins": Case(
        "three convolutions, 4 batches of 32 proteins", partial(conv_model, partial(proteins, 32))
    ),
    "deep-molecules": Case(
        "four blocks, 4 batches of 32 molecules",
        partial(deep_models, [molecules(32, seed) for seed in range(4)]),
    ),
    "deep-single": Case("four blocks, one graph of 100", partial(deep_models, [[100]])),
    "recomputed-molecules": Case(
        "eight gated blocks, recomputed, 3 hops, 256 molecules",
        partial(recomputed, molecules(256), hops=3, gated=True, node_channels=0),
        RECOMPUTED,
    ),
    "recomputed-single": Case(
        "eight blocks, recomputed, one graph of 300", partial(recomputed, [300]), RECOMPUTED
    ),
    "block": Case(
        "PPGN's block, 32 molecules, 32 channels",
        partial(ppgn_block, molecules(32), 32),
        [
            Target(
                "a user's / ours",
                "time",
                lambda s: s["a user's"] / s["ours"],
                "at most",
                lambda _: 1.2,
            )
        ],
    ),
}
