"""Count triangles in graphs of mixed sizes, on several processes or machines.

    torchrun --standalone --nproc-per-node 2 examples/distributed_training.py

For several machines, run it on each with torchrun's --nnodes and --rdzv-endpoint.
"""

import argparse
import os
import random

import networkx as nx
import torch
import torch.distributed as dist
from torch.nn import LayerNorm, Linear
from torch.nn.parallel import DistributedDataParallel
from torch_geometric import seed_everything
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import from_networkx

from pyg_univgnn.loader import BudgetBatchSampler
from pyg_univgnn.nn import UniversalConv


def random_graph() -> Data:
    graph = nx.random_regular_graph(4, random.choice(range(8, 25)))
    triangles = torch.tensor([[float(count)] for count in nx.triangles(graph).values()])
    return Data(torch.ones(len(graph), 1), from_networkx(graph).edge_index, y=triangles)


class Net(torch.nn.Module):
    """No BatchNorm, so the result does not depend on how the ranks share the graphs."""

    def __init__(self, in_channels: int, width: int, order: int) -> None:
        super().__init__()
        self.first = UniversalConv(in_channels, width, order=order)
        self.second = UniversalConv(width, width, order=order)
        self.norm, self.head = LayerNorm(width), Linear(width, 1)

    def forward(self, data: Batch) -> torch.Tensor:
        x = self.norm(self.first(data.x, data.edge_index, batch=data.batch)).relu()
        return self.head(x + self.second(x, data.edge_index, batch=data.batch))


def backward(model: DistributedDataParallel, data: Batch) -> None:
    """Leave the gradient of the mean error over the nodes of all ranks.

    Ranks hold different numbers of nodes, so the average of their own means would be biased.
    """
    nodes = torch.tensor(data.num_nodes, device=data.y.device)
    dist.all_reduce(nodes)
    error = (model(data) - data.y).square().sum()
    (error * dist.get_world_size() / nodes).backward()


@torch.no_grad()
def relative_error(model: Net, loader: DataLoader, device: torch.device) -> float:
    """MSE over variance. The sampler repeats no graph, so the ranks' sums make the exact figure."""
    totals = torch.zeros(4, dtype=torch.float64, device=device)
    for data in loader:
        y = data.to(device).y
        totals += torch.cat([(model(data) - y) ** 2, y**2, y, torch.ones_like(y)], dim=1).sum(0)
    dist.all_reduce(totals)
    error, square, mean, _ = (totals / totals[-1]).tolist()
    return error / (square - mean**2)


def train(args: argparse.Namespace, device: torch.device) -> None:
    seed_everything(args.seed)  # Every rank makes the same graphs.
    graphs = [random_graph() for _ in range(2 * args.graphs)]
    train_set, test_set = graphs[: args.graphs], graphs[args.graphs :]
    sampler = BudgetBatchSampler(train_set, args.budget, args.order, shuffle=True, seed=args.seed)
    loader = DataLoader(train_set, batch_sampler=sampler)
    test_sampler = BudgetBatchSampler(test_set, args.budget, args.order)
    test_loader = DataLoader(test_set, batch_sampler=test_sampler)

    model = DistributedDataParallel(Net(1, args.width, args.order).to(device))
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks take {len(loader)} steps an epoch each.", flush=True)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for data in loader:
            optimizer.zero_grad()
            backward(model, data.to(device))
            optimizer.step()
            schedule.step()
        error = relative_error(model.module, test_loader, device)
        if dist.get_rank() == 0:
            print(f"epoch {epoch + 1:>3}: test MSE / variance {error:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--order", type=int, default=3, help="of UniversalConv")
    parser.add_argument("--budget", type=float, default=30_000, help="sum of n^order in a batch")
    parser.add_argument("--graphs", type=int, default=256, help="to train on, and to test on")
    parser.add_argument("--width", type=int, default=16, help="channels in each layer")
    parser.add_argument("--epochs", type=int, default=8, help="passes over the graphs")
    parser.add_argument("--lr", type=float, default=1e-2, help="Adam's initial learning rate")
    parser.add_argument("--seed", type=int, default=0, help="for the graphs and the weights")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of every rank")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error(f"start it with: torchrun --standalone --nproc-per-node 2 {__file__}")

    device = torch.device("cpu")
    if args.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    train(args, device)
    dist.barrier()  # Gloo can hang if it is shut down while it still holds the last tensor.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
