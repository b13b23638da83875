"""One rank of test_distributed.py. It saves each step's graphs and gradients."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import random_graph, randomise
from subjects import KINDS, build, run
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import Batch

from pyg_univgnn.loader import BudgetBatchSampler

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import distributed_training

# The last graph has no nodes and follows one that is over the budget, so it is a batch of its own.
SIZES = [3, 4, 1, 5, 2, 2, 9, 0]
BUDGET = 30


def setting():
    """The same graphs and weights in every process."""
    torch.manual_seed(0)
    graphs = [random_graph(n) for n in SIZES]
    for graph in graphs:
        graph.y = torch.randn(graph.num_nodes, 1, dtype=torch.float64)
    modules = {kind: build(kind, edge_dim=2) for kind in KINDS}
    return graphs, modules | {"example": randomise(distributed_training.Net(3, 4, 3))}


def gradients(module):
    return [parameter.grad.clone() for parameter in module.parameters()]


def main(folder):
    dist.init_process_group("gloo")
    graphs, modules = setting()
    sampler = BudgetBatchSampler(graphs, BUDGET)
    record = {"batches": list(sampler)}
    for kind, module in modules.items():
        parallel, record[kind] = DistributedDataParallel(module), []
        for batch in sampler:
            module.zero_grad()
            data = Batch.from_data_list([graphs[graph] for graph in batch])
            if kind == "example":
                distributed_training.backward(parallel, data)
            else:
                run(parallel, data).square().sum().backward()
            record[kind].append(gradients(module))
    torch.save(record, Path(folder) / f"{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
