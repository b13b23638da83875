"""Measure local pairs beside message passing, on real graphs and meshes. Needs Linux with glibc."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from math import isqrt
from pathlib import Path

import networkx as nx
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import ZINC, HeterophilousGraphDataset, Planetoid
from torch_geometric.utils import from_smiles, to_undirected

from benchmarks.command import choose, options, run
from benchmarks.contenders import Convs, from_scratch, named, with_floor
from benchmarks.experiments.deep.convs import gin_conv
from benchmarks.measure import Contenders
from benchmarks.recipes.loop import Wrap, bare
from benchmarks.targets import Case, at_most, faster, ratio, under
from pyg_univgnn.nn import KroneckerConv, KroneckerGNN, WithPairs

WIDTH, EDGE_DIM, LAYERS = 64, 3, 4

Source = Callable[[], Sequence[Data]]


def convs(wrap: Wrap) -> Convs:
    return Convs(wrap(gin_conv(WIDTH, EDGE_DIM), edge_dim=EDGE_DIM) for _ in range(LAYERS))


def power_law(nodes: int) -> list[Data]:
    """Each new node joins five earlier ones, by preferential attachment."""
    edges = torch.tensor(list(nx.barabasi_albert_graph(nodes, 5, seed=0).edges), device="cpu")
    return [Data(edge_index=to_undirected(edges.T), num_nodes=nodes)]


def mesh(nodes: int) -> list[Data]:
    """A square of triangles, with six edges at an inner node."""
    ids = torch.arange(isqrt(nodes) ** 2).view(isqrt(nodes), -1)
    ends = (ids[:-1], ids[1:]), (ids[:, :-1], ids[:, 1:]), (ids[:-1, :-1], ids[1:, 1:])
    edges = torch.cat([torch.stack(each).flatten(1) for each in ends], dim=1)
    return [Data(edge_index=to_undirected(edges), num_nodes=ids.numel())]


def read_smiles(path: Path) -> list[Data]:
    graphs = list(map(from_smiles, path.read_text("utf-8-sig").split()[:128]))
    if not graphs:
        raise SystemExit(f"{path} is empty, expected one SMILES on each line")
    for graph in graphs:
        if not graph.num_nodes:  # PyG makes an empty graph of what it cannot parse.
            raise SystemExit(f"{path} holds {graph.smiles!r}, expected one SMILES on each line")
    return graphs


def batches_of(source: Source, size: int) -> list[Batch]:
    """The first four, with random features."""
    graphs = [
        Data(torch.randn(g.num_nodes, WIDTH), g.edge_index, torch.randn(g.num_edges, EDGE_DIM))
        for g in source()[: 4 * size]
    ]
    parts = (graphs[first : first + size] for first in range(0, len(graphs), size))
    return [Batch.from_data_list(part).to(graphs[0].x.device) for part in parts]


def deep(hops: int | None, width: int = 32) -> KroneckerGNN:
    return KroneckerGNN(WIDTH, width, LAYERS, 1, edge_dim=EDGE_DIM, hops=hops)


def beside_gine(source: Source, size: int = 1, trains: bool = True, tag: str = "") -> Contenders:
    batches, found = batches_of(source, size), {}
    gcns = Convs(KroneckerConv(WIDTH, WIDTH, edge_dim=EDGE_DIM) for _ in range(LAYERS))
    models = {
        f"ours{tag}": convs(WithPairs),
        f"KroneckerConv{tag}": gcns,
        f"KroneckerGNN{tag}": deep(2, 16),
    }
    for name, model in models.items():
        found |= named(name, with_floor(model, batches, trains))
    peer = from_scratch(convs(bare), batches, trains)._replace(role="peer", of=tuple(models))
    return found | {f"GINEConv{tag}": peer}


def beside_dense(source: Source, size: int) -> Contenders:
    batches = batches_of(source, size)
    dense = from_scratch(deep(None), batches)._replace(role="peer")
    return with_floor(deep(3), batches) | {"dense": dense}


def tenfold(nodes: int) -> Contenders:
    return beside_gine(partial(mesh, nodes)) | beside_gine(partial(mesh, 10 * nodes), tag=", 10x")


def cases(args: argparse.Namespace) -> dict[str, Case]:
    def zinc() -> ZINC:
        return ZINC(args.root / "ZINC", subset=True)

    def peptides() -> list[Data]:
        if args.peptides is None:
            raise SystemExit("the cases on peptides need --peptides")
        return read_smiles(args.peptides)

    with_hubs = {
        "cora": ("Cora", partial(Planetoid, args.root / "Planetoid", "Cora")),
        "tolokers": (
            "Tolokers",
            partial(HeterophilousGraphDataset, args.root / "Heterophilous", "Tolokers"),
        ),
        "power-law": ("a power-law graph of 20,000 nodes", partial(power_law, 20_000)),
    }
    return {
        **{
            f"zinc-{size}": Case(
                f"ZINC, 4 batches of {size}",
                partial(beside_gine, zinc, size),
                [at_most(bound, "GINEConv")],
            )
            for size, bound in ((32, 1.8), (128, 1.5))
        },
        "peptides": Case(
            "peptides, 4 batches of 32",
            partial(beside_gine, peptides, 32),
            [at_most(1.5, "GINEConv")],
        ),
        "peptides-dense": Case(
            "KroneckerGNN with 3 hops, peptides, 4 batches of 8",
            partial(beside_dense, peptides, 8),
            [faster(15, "dense"), ratio("dense", "ours", "memory", "at least", 10)],
        ),
        **{
            name: Case(title, partial(beside_gine, source), [at_most(4, "GINEConv")])
            for name, (title, source) in with_hubs.items()
        },
        "mesh-tenfold": Case(
            "meshes of 10,000 and 100,000 nodes",
            partial(tenfold, 10_000),
            [
                ratio(f"{name}, 10x", name, quantity, "at most", 12)
                for name in ("ours", "KroneckerGNN")
                for quantity in ("time", "memory")
            ],
        ),
        "mesh-million": Case(
            "a mesh of a million nodes, inference",
            partial(beside_gine, partial(mesh, 10**6), trains=False),
            [
                ratio("ours", "GINEConv", "memory", "at most", 1.05),
                under(5900, "KroneckerConv"),
                under(8000, "KroneckerGNN"),
            ],
        ),
    }


def main() -> None:
    parser = options("python -m benchmarks.local", __doc__, cases(argparse.Namespace(root=Path())))
    parser.add_argument("--root", type=Path, default="data", help="of the data sets")
    parser.add_argument("--peptides", type=Path, help="a text file with a SMILES on each line")
    args = parser.parse_args()
    chosen = choose(parser, args, cases(args))
    with torch.device(args.device):
        for each in tenfold(9).values():  # Loads the libraries and the kernels.
            each.step()
    run(chosen, args)


if __name__ == "__main__":
    main()
