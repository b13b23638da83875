"""Draw the manual's pictures beside this file."""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter

import networkx as nx
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from rdkit.Chem import MolFromSmiles
from rdkit.Chem.rdDepictor import Compute2DCoords
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import from_smiles

from benchmarks.experiments.cycle_counting import count_cycles
from benchmarks.experiments.deep.graph6 import to_data
from benchmarks.experiments.deep.networks import NAMES, build
from benchmarks.experiments.shortest_paths import random_graph
from pyg_univgnn import Basis, GraphTensor, einsum
from pyg_univgnn.nn import KroneckerGNN

SMILES = "CN1C(=O)CN=C(c2ccccc2)c2cc(Cl)ccc21"
"""Diazepam."""

BLUE, ORANGE = "#0072B2", "#E69F00"


def show(axes: Axes, matrix: Tensor, title: str, **colours: object) -> None:
    axes.imshow(matrix, **{"cmap": "Blues"} | colours)
    axes.set(title=title, xticks=[], yticks=[])


def operators() -> Figure:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    grid = figure.add_gridspec(3, 6, width_ratios=[1.6, *[1] * 5])
    matrix = torch.tensor([[4.0, 0, 6, 3], [0, 1, 0, 2], [0, 0, 0, 0], [1, 0, 5, 3]])
    x, scale = GraphTensor.from_list([matrix.unsqueeze(2)]), {"vmin": 0, "vmax": 6}
    show(figure.add_subplot(grid[:, 0]), matrix, "input", **scale)
    for place, operator in enumerate(map(str, Basis(2, 2))):
        out = einsum(operator, x, aggr="mean").to_list()[0].squeeze(2)
        show(figure.add_subplot(grid[place // 5, 1 + place % 5]), out, operator, **scale)
    return figure


def supports() -> Figure:
    """The pairs of one atom on the molecule, and those of all atoms as a matrix."""
    figure, atom = Figure(figsize=(9, 4.6), layout="constrained"), 6
    Compute2DCoords(molecule := MolFromSmiles(SMILES))
    points = torch.tensor(molecule.GetConformer().GetPositions())[:, :2]
    edge_index, n = from_smiles(SMILES).edge_index, len(points)
    for (top, bottom), hops in zip(figure.subplots(2, 4).T, (1, 2, 3, None), strict=True):
        pairs = GraphTensor.from_pyg(None, edge_index, hops=hops)
        kept = (0 * pairs + 1).to_list()[0].squeeze(2)
        top.plot(*points[edge_index].permute(2, 0, 1), color="grey", zorder=1)
        colours = [ORANGE if i == atom else BLUE if kept[atom, i] else "white" for i in range(n)]
        top.scatter(*points.T, c=colours, edgecolors="grey", s=60)
        top.set(title=f"hops={hops}" if hops else "dense", aspect="equal")
        top.axis("off")
        show(bottom, kept, "", vmin=0, vmax=1.3)
        bottom.scatter(kept[atom].nonzero(), [atom] * int(kept[atom].sum()), 14, ORANGE, marker="s")
        bottom.set_xlabel(f"{kept.sum():.0f} of {n * n} pairs")
    return figure


def fit(
    model: Module, predict: Callable[[Batch], Tensor], graphs: list[Data], epochs: int
) -> float:
    """The median seconds of a step."""
    loader, seconds = DataLoader(graphs, 32, shuffle=True), []
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * len(loader))
    for data in (data for _ in range(epochs) for data in loader):
        start = perf_counter()
        optimizer.zero_grad()
        (predict(data) - data.y).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        seconds.append(perf_counter() - start)
    model.eval().requires_grad_(False)
    return median(seconds)


def state() -> Figure:
    """The channel whose last state follows the distances best."""
    # The hop counts that come with walks would give the answer away.
    model, molecule = KroneckerGNN(1, 16, 3, 1, level="pair", walk_length=0), from_smiles(SMILES)

    def predict(data: Batch) -> Tensor:
        return model(data.x, data.edge_index, batch=data.batch).at(data.pair_index)

    fit(model, predict, [random_graph(random.randint(14, 24)) for _ in range(640)], 10)
    x, edge_index = torch.ones(molecule.num_nodes, 1), molecule.edge_index
    out, states = model(x, edge_index, return_states=True)
    layers, apart = [each.pairs.to_list()[0] for each in states], ~torch.eye(len(x), dtype=bool)
    truth = nx.floyd_warshall_numpy(nx.Graph(edge_index.T.tolist()), range(len(x)))
    truth = torch.from_numpy(truth).float()
    channel = torch.cat([truth[apart][None], layers[-1][apart].T]).corrcoef()[0, 1:].abs().argmax()
    panels = {"edges": GraphTensor.from_pyg(None, edge_index).to_list()[0][..., 0]}
    panels |= {f"after layer {t}": each[..., channel] for t, each in enumerate(layers, 1)}
    panels |= {"output": out.to_list()[0][..., 0], "true distances": truth}
    figure = Figure(figsize=(10, 2.1), layout="constrained")
    for axes, (title, matrix) in zip(figure.subplots(1, 6), panels.items(), strict=True):
        show(axes, matrix.where(apart, torch.nan), title, cmap="viridis")
    return figure


def measure_costs() -> dict[str, tuple[float, float]]:
    """Each model learns the cycles of 3 to 6 nodes at each node, in one loop and untuned."""
    drawn = [nx.gnm_random_graph(n := random.randint(12, 24), 2 * n) for _ in range(1200)]
    counts = list(map(count_cycles, drawn))
    spread, centre = torch.std_mean(torch.cat(counts[:800]), 0)
    graphs = [
        to_data(graph).update({"y": (y - centre) / spread})
        for graph, y in zip(drawn, counts, strict=True)
    ]
    test, found = Batch.from_data_list(graphs[800:]), {}
    models = [
        (kind, NAMES[kind], 3) for kind in ("gin", "ign", "ppgn", "wrapped-conv", "kronecker")
    ]
    models += [("local", "KroneckerGNN(hops=2)", 3), ("kronecker", "KroneckerGNN(order=4)", 4)]
    for kind, name, order in models:
        options = {"seed": 0, "width": 32, "layers": 3, "hops": 2, "device": "cpu"}
        model = build(kind, graphs[0], 4, "node", argparse.Namespace(order=order, **options))
        milliseconds = 1000 * fit(model, model, graphs[:800], 16)
        error = ((model(test) - test.y).square().mean(0) / test.y.var(0)).mean().item()
        print(f"| {name} | {milliseconds:.1f} | {error:.2g} |", flush=True)
        found[name] = milliseconds, error
    return found


def cost() -> Figure:
    axes = (figure := Figure((8, 4.2), layout="constrained")).subplots()
    for name, point in measure_costs().items():
        axes.scatter(*point, color=ORANGE if name in ("GIN", "IGN", "PPGN") else BLUE)
        rise = -14 if "hops" in name else 7  # That point lies just under the dense model's.
        axes.annotate(name, point, (0, rise), textcoords="offset points", ha="center", size=9)
    axes.set(xlabel="ms for a training step on 32 graphs", title="Counting cycles of 3 to 6 nodes")
    axes.set(yscale="log", ylabel="test MSE / variance")
    axes.margins(0.15, 0.15)
    axes.set_xlim(left=0)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params(which="minor", labelleft=False)
    axes.grid(alpha=0.3)
    return figure


def main() -> None:
    pictures = {each.__name__: each for each in (operators, supports, state, cost)}
    parser = argparse.ArgumentParser("python -m docs.pictures.draw", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=pictures, default=pictures)
    for name in parser.parse_args().only:
        random.seed(0)
        torch.manual_seed(0)
        pictures[name]().savefig(Path(__file__).with_name(f"{name}.png"), dpi=110)


if __name__ == "__main__":
    main()
