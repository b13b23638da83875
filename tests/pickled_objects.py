"""Write what users store whole to tests/pickled/, for every later release to open.

python tests/pickled_objects.py
"""

from pathlib import Path

import saved_weights
import torch
from helpers import random_graph, randomise
from saved_weights import construct, output
from torch.export import Dim, export
from torch_geometric.data import Batch
from traced import MODULES

import pyg_univgnn
from pyg_univgnn import GraphTensor
from pyg_univgnn.loader import BudgetBatchSampler
from pyg_univgnn.transforms import HideLinks, Prepare

FOLDER = Path(__file__).parent / "pickled"
INPUTS = "x", "edge_index", "edge_attr", "edge_weight", "batch"
HUB_DEGREE = 20

LOCAL = {"edge_dim": 2, "hops": 2}
CASES = [
    *saved_weights.CASES,
    ("KroneckerConv", (3, 4), {"edge_dim": 2}),
    ("KroneckerConv", (3, 2), {"edge_dim": 2, "hops": 3, "pair_channels": 2, "act": "tanh"}),
    ("KroneckerGNN", (3, 4, 2), LOCAL),
    ("KroneckerGNN", (3, 2, 1), LOCAL | {"order": 4, "node_channels": 0, "level": "pair"}),
    ("KroneckerGNN", (3, 2, 1), LOCAL | {"product": "edges", "node_channels": 0, "jk": "max"}),
    (
        "KroneckerGNN",
        (3, 2, 2),
        LOCAL | {"norm": "layer", "act": "silu", "level": "graph", "readout": "mean"},
    ),
]
PROGRAMS = "conv", "gelu", "kronecker", "local", "own-local", "links", "molecules"


def graphs_with_a_hub():
    graphs = [random_graph(n) for n in (5, 0, HUB_DEGREE + 3, 1)]
    spokes = torch.stack([torch.zeros(HUB_DEGREE).long(), torch.arange(1, HUB_DEGREE + 1)])
    graphs[2].edge_index[:, :HUB_DEGREE] = spokes
    return graphs


def modules(inputs):
    cases = []
    for name, args, options in CASES:
        case = {"module": name, "args": args, "options": options}
        module = randomise(construct(case))
        case |= {"class": name, "module": module, "state_dict": module.state_dict()}
        cases.append(case | {"output": output(module, inputs)})
        if name != "KroneckerBlock":
            cases[-1]["lazy"] = construct(case | {"module": name, "args": (-1, *args[1:])})
    return {"inputs": inputs, "cases": cases}


def data_objects(graphs, inputs):
    local = GraphTensor.from_pyg(**inputs, hops=2)
    return {
        "prepared": Prepare(hops=[1, 2])(graphs),
        "dense": GraphTensor.from_pyg(**inputs),
        "local": local,
        "local_squared": (local @ local).to_list(),
        "sampler": BudgetBatchSampler(list(range(12)), 100, shuffle=True),
        "transforms": [Prepare(hops=2), HideLinks(0.5, negatives=1)],
    }


def write_programs(folder, inputs):
    """One program is exported with no batch, and takes all the graphs for one."""
    folder.mkdir()
    nodes, edges = Dim("nodes"), Dim("edges")
    shapes = {"x": {0: nodes}, "edge_index": {1: edges}, "edge_attr": {0: edges}}
    calls = {name: (name, shapes | {"batch": {0: nodes}}) for name in PROGRAMS}
    expected = {}
    for file, (name, dynamic) in (calls | {"no-batch": ("conv", shapes)}).items():
        given = {key: inputs[key] for key in dynamic}
        program = export(MODULES[name]().double(), (), given, dynamic_shapes=dynamic)
        for graph in program.graph_module.modules():
            for node in graph.graph.nodes:
                node.meta.pop("stack_trace", None)  # It names the files of this machine.
        torch.export.save(program, folder / f"{file}.pt2")
        expected[file] = given, program.module()(**given).detach()
    torch.save(expected, folder / "outputs.pt")


def write(version):
    torch.manual_seed(0)
    graphs = graphs_with_a_hub()
    inputs = {name: Batch.from_data_list(graphs)[name] for name in INPUTS}
    files = {f"modules-{version}": modules(inputs), version: data_objects(graphs, inputs)}
    files[f"prepared-graph-{version}"] = Prepare(hops=2)(graphs[0])
    for name, contents in files.items():
        with (FOLDER / f"{name}.pt").open("xb") as file:  # A release's file is never rewritten.
            torch.save(contents, file)
    write_programs(FOLDER / f"programs-{version}", inputs)


if __name__ == "__main__":
    write(pyg_univgnn.__version__)
