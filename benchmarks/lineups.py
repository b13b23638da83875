"""For a layer or a model on random graphs: ours, its floor and its peers."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, ReLU, Sequential

from benchmarks import padded
from benchmarks.basis_tensors import stored_entries
from benchmarks.contenders import (
    HAS_PELICAN,
    by_size,
    deep_contenders,
    fresh_batches,
    from_scratch,
    named,
    packed,
    paper,
    pelican,
    row_wise,
    stored,
    training_step,
    with_floor,
)
from benchmarks.experiments.conv_net import ConvNet
from benchmarks.floors import Product, matrix_products, record_products, sigmoid_pass
from benchmarks.measure import Contender, Contenders
from benchmarks.padded_kronecker import kronecker_gnn
from benchmarks.users_block import UsersBlock
from benchmarks.workloads import dense_graphs, molecules, sparse_batch
from pyg_univgnn import GraphTensor, einsum
from pyg_univgnn.nn import (
    PPGN,
    EquivariantLinear,
    KroneckerGNN,
    KroneckerLayer,
    UniversalGNN,
    UniversalLayer,
)

PAPER_ENTRIES = 2**28
"""The paper's method runs where its basis tensors take at most a gigabyte."""


def _beside_parts(layer: Module, graphs: Sequence[Tensor]) -> Contenders:
    """For work that padded tensors would not fit."""
    return {"ours": packed(layer, graphs), "by size": by_size(layer, graphs)}


def _beside_all(layer: EquivariantLinear | UniversalLayer, graphs: Sequence[Tensor]) -> Contenders:
    contenders = _beside_parts(layer, graphs) | {"padded": stored(layer, graphs)}
    if stored_entries(layer, list(map(len, graphs))) <= PAPER_ENTRIES:
        contenders["paper"] = paper(layer, graphs)
    return contenders


def _on_pairs(sizes: Sequence[int], width: int, layers: int) -> Contender:
    """The floor of a model that has no ``Linear`` on its pairs: one product in each layer."""
    return matrix_products([Product(sum(n**2 for n in sizes), width, width)] * layers)


def linear(sizes: Sequence[int], channels: int) -> Contenders:
    layer, graphs = EquivariantLinear(channels, channels), dense_graphs(sizes, channels)
    return {
        **_beside_all(layer, graphs),
        **({"pelican-lite": pelican(layer, graphs)} if HAS_PELICAN else {}),
        "Linear": row_wise(Linear(channels, channels), sizes, channels),
    }


def hidden(sizes: Sequence[int], out_order: int = 0, act: str = "sigmoid") -> Contenders:
    layer = UniversalLayer(4, 32, 4, order=3, out_order=out_order, act=act)
    return {
        **_beside_all(layer, dense_graphs(sizes, 4)),
        "sigmoid pass": sigmoid_pass(32 * sum(n**3 for n in sizes)),
    }


def single(n: int, order: int, width: int) -> Contenders:
    return {
        **_beside_parts(UniversalLayer(4, width, 4, order=order), dense_graphs([n], 4)),
        "sigmoid pass": sigmoid_pass(width * n**order),
    }


def kronecker(n: int, width: int) -> Contenders:
    layer = KroneckerLayer(width, width, width, orders=(2, 2), out_order=2)
    floor = row_wise(Linear(width, width), [n], width)
    return _beside_parts(layer, dense_graphs([n], width)) | {"Linear": floor}


def _work(order: int, sizes: Sequence[int]) -> tuple[Module, Sequence[Tensor]]:
    """The layer of the other cases, and its input."""
    layer = EquivariantLinear(64, 64) if order == 2 else UniversalLayer(4, 32, 4, order=order)
    return layer, dense_graphs(sizes, layer.in_channels)


def tenfold(order: int) -> Contenders:
    sizes, width = molecules(100), 64 if order == 2 else 32
    plain = Sequential(Linear(width, width), ReLU())
    return {
        **_beside_parts(*_work(order, sizes)),
        **named("ours, 10x", _beside_parts(*_work(order, sizes * 10))),
        "Linear + ReLU": row_wise(plain, sizes, width),
        "Linear + ReLU, 10x": row_wise(plain, sizes * 10, width)._replace(of=("ours, 10x",)),
    }


def outlier(order: int) -> Contenders:
    small = molecules(64)
    return {
        **_beside_parts(*_work(order, [*small, 200])),
        "small alone": Contender(packed(*_work(order, small)).step, role="floor"),
        "large alone": Contender(packed(*_work(order, [200])).step, role="floor"),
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

    def flat(result: list[Tensor]) -> list[Tensor]:
        return [each.flatten() for each in result]

    rows = [each.values for each in ours]
    return {
        "ours": Contender(
            training_step(lambda: einsum("ljk,ilk,ijl->ijk", *ours).values, rows), flat
        ),
        "torch.einsum": Contender(
            training_step(lambda: torch.einsum("ljkc,ilkc,ijlc->ijkc", *dense), dense), flat, "peer"
        ),
        "matrix products": matrix_products([Product(width * n**2, n, n)]),
    }


def triples_inference(n: int) -> Contenders:
    ours, on_pairs = (
        KroneckerGNN(8, 8, 4, 1, order=4, state_order=k, level="graph") for k in (3, 2)
    )
    batches = [sparse_batch([n], 8)]
    for model in ours, on_pairs:  # Loading the kernels would count as memory.
        from_scratch(model, [sparse_batch([3], 8)], trains=False).step()
    peer = from_scratch(on_pairs, batches, trains=False)._replace(role="peer")
    return with_floor(ours, batches, trains=False) | {"a state on pairs": peer}
