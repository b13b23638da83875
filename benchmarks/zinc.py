"""The cases of the deep models on ZINC, or on synthetic molecules where it is absent."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import torch
from torch.nn import Module
from torch.nn.functional import one_hot
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import ZINC

from benchmarks.contenders import Convs, deep_contenders, fresh_batches, on_edges
from benchmarks.experiments.deep.convs import gin_conv
from benchmarks.experiments.zinc import ATOM_TYPES as ATOMS
from benchmarks.experiments.zinc import BOND_TYPES as BONDS
from benchmarks.measure import Contenders
from benchmarks.padded_kronecker import kronecker_gnn
from benchmarks.targets import Case, at_most, faster, ratio
from benchmarks.workloads import molecules, synthetic_molecules
from pyg_univgnn.transforms import Prepare

Source = Callable[[], Sequence[Data]]


def find_molecules(root: Path) -> tuple[str, Source]:
    """The name and the loader of the graphs. It never downloads."""
    if (root / "ZINC" / "raw" / "train.pickle").exists():
        return "ZINC", cache(partial(ZINC, str(root / "ZINC"), subset=True))
    return "synthetic molecules", partial(synthetic_molecules, molecules(256))


def batches_of(
    source: Source,
    size: int,
    count: int,
    collate: Callable[[list[Data]], Batch] = Batch.from_data_list,
) -> list[Batch]:
    """Of the first graphs, with one-hot atoms and bonds, on the default device."""
    with torch.device("cpu"):
        graphs = [
            Data(
                one_hot(each.x[:, 0], ATOMS).float(),
                each.edge_index,
                one_hot(each.edge_attr - 1, BONDS).float(),
            )
            for each in source()[: size * count]
        ]
        batches = [collate(graphs[k * size : (k + 1) * size]) for k in range(count)]
    return [batch.to(torch.empty(0).device) for batch in batches]


def kronecker(
    batches: Callable[[], Sequence[Batch]], width: int, layers: int = 4, **options: object
) -> Contenders:
    def make(nn: ModuleType) -> Module:
        return nn.KroneckerGNN(ATOMS, width, layers, 1, edge_dim=BONDS, level="graph", **options)

    return deep_contenders(make, batches(), kronecker_gnn)


def prepared(source: Source, hops: int | None) -> Contenders:
    """Another version cannot read these batches' tables, so it has to run its own case."""
    contenders = kronecker(partial(batches_of, source, 32, 4, Prepare(hops)), 32, hops=hops)
    return contenders | {"ours": contenders["ours"]._replace(rebuild=None)}


def convs(batches: Callable[[], Sequence[Batch]], width: int = 64) -> Contenders:
    def make(nn: ModuleType) -> Module:
        return Convs(nn.WithPairs(gin_conv(width, BONDS), edge_dim=BONDS) for _ in range(4))

    wide = [each.update({"x": torch.randn(each.num_nodes, width)}) for each in batches()]
    gine = Convs(gin_conv(width, BONDS) for _ in range(4))
    peer = fresh_batches(gine, wide, partial(on_edges, gine))
    return deep_contenders(make, wide) | {"GINEConv": peer._replace(comparable=None, role="peer")}


DENSE = [
    faster(1.5, "padded")._replace(device="cuda"),
    ratio("ours", "padded", "memory", "at most", 0.5)._replace(device="cuda"),
]


def zinc_cases(root: Path) -> dict[str, Case]:
    """Every step has at least two batches, so that none finds its tables built."""
    name, source = find_molecules(root)
    cases = {}
    for size, count, width, local_bound, wrapped_bound in (
        (32, 4, 32, 3.5, 1.8),
        (128, 2, 64, 2.5, 1.5),
    ):
        batches, work = (
            partial(batches_of, source, size, count),
            f"{name}, {count} batches of {size}",
        )
        cases[f"zinc-dense-{size}"] = Case(
            f"KroneckerGNN, width {width}, {work}", partial(kronecker, batches, width), DENSE
        )
        cases[f"zinc-local-{size}"] = Case(
            f"KroneckerGNN, 3 hops, width {width}, {work}",
            partial(kronecker, batches, width, hops=3),
            [at_most(local_bound, "matrix products")],
        )
        cases[f"zinc-convs-{size}"] = Case(
            f"four wrapped GINEConvs, {work}",
            partial(convs, batches),
            [at_most(wrapped_bound, "GINEConv")],
        )
    for kind, hops in ("dense", None), ("local", 3):
        cases[f"zinc-prepared-{kind}"] = Case(
            f"KroneckerGNN, {'3 hops, ' if hops else ''}width 32, {name}, 4 prepared batches of 32",
            partial(prepared, source, hops),
            [] if hops else DENSE,
        )
    cases["zinc-recommended"] = Case(
        f"KroneckerGNN as recommended for molecules, {name}, 2 batches of 64",
        partial(kronecker, partial(batches_of, source, 64, 2), 32, 6, hops=3),
    )
    equal = partial(batches_of, partial(synthetic_molecules, [25] * 64), 32, 2)
    cases["order-4"] = Case(
        "KroneckerGNN, order 4, 2 batches of 32 synthetic molecules of 25 atoms",
        partial(kronecker, equal, 32, order=4),
    )
    return dict(sorted(cases.items()))
