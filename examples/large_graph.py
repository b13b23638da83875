"""Classify the nodes of a graph that is too large to densify, from a subgraph around each."""

import argparse

import torch
from torch.nn import BatchNorm1d, Linear, Module, ModuleList
from torch.nn.functional import cross_entropy
from torch_geometric import seed_everything
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import k_hop_subgraph, remove_self_loops, subgraph, to_undirected
from tqdm import tqdm, trange

from pyg_univgnn.loader import BudgetBatchSampler
from pyg_univgnn.nn import UniversalConv

RING_LENGTHS = 3, 4, 12


def planted_rings(num_nodes: int) -> Data:
    """Each node lies on one ring, whose length is its class. Random edges tie them all together."""
    labels = torch.arange(len(RING_LENGTHS)).repeat_interleave(num_nodes // 36 * 12)
    edges = [torch.randint(len(labels), (2, len(labels)))]
    for label, length in enumerate(RING_LENGTHS):
        rings = (labels == label).nonzero().view(-1, length)
        edges.append(torch.stack([rings.flatten(), rings.roll(1, dims=1).flatten()]))
    edge_index = to_undirected(remove_self_loops(torch.cat(edges, dim=1))[0])
    return Data(x=torch.ones(len(labels), 1), edge_index=edge_index, y=labels)


def neighbourhood(graph: Data, node: int, hops: int, max_nodes: int) -> Data:
    """The subgraph around ``node``, which a last channel of ``x`` marks."""
    nodes, edge_index, root, _ = k_hop_subgraph(
        node, hops, graph.edge_index, relabel_nodes=True, num_nodes=graph.num_nodes
    )
    is_root = torch.arange(len(nodes)) == root
    if len(nodes) > max_nodes:
        # One hub would cost more than all the other subgraphs. The nearest nodes stay.
        rank = torch.rand(len(nodes)) + 2 * is_root
        rank[edge_index[0, is_root[edge_index[1]]]] += 1
        keep = rank.topk(max_nodes).indices
        edge_index, _ = subgraph(keep, edge_index, relabel_nodes=True, num_nodes=len(nodes))
        nodes, is_root = nodes[keep], is_root[keep]
    x = torch.cat([graph.x[nodes], is_root.unsqueeze(1)], dim=1)
    return Data(x=x, edge_index=edge_index, is_root=is_root, y=graph.y[node])


class ConvNet(Module):
    """Each subgraph is a graph of the batch, and only its root is scored."""

    def __init__(self, width: int, order: int) -> None:
        super().__init__()
        self.convs = ModuleList(UniversalConv(c, width, order=order) for c in (2, width, width))
        self.norms = ModuleList(BatchNorm1d(width) for _ in self.convs)
        self.head = Linear(width, len(RING_LENGTHS))

    def forward(self, data: Batch) -> torch.Tensor:
        x = data.x
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x, data.edge_index, batch=data.batch)).relu()
        return self.head(x)[data.is_root]


def train(model: ConvNet, subgraphs: list[Data], args: argparse.Namespace) -> None:
    sampler = BudgetBatchSampler(subgraphs, args.budget, shuffle=True, seed=args.seed)
    loader = DataLoader(subgraphs, batch_sampler=sampler)
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    for epoch in trange(args.epochs, desc="training", unit="epoch"):
        sampler.set_epoch(epoch)
        for data in loader:
            optimizer.zero_grad()
            cross_entropy(model(data.to(args.device)), data.y).backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def accuracy(model: ConvNet, subgraphs: list[Data], args: argparse.Namespace) -> float:
    loader = DataLoader(subgraphs, batch_sampler=BudgetBatchSampler(subgraphs, args.budget))
    model.eval()
    hits = sum((model(data.to(args.device)).argmax(1) == data.y).sum() for data in loader)
    return float(hits / len(subgraphs))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=72_000, help="rounded down to 36s")
    parser.add_argument("--roots", type=int, default=500, help="nodes to train on, and to test on")
    parser.add_argument("--hops", type=int, default=2, help="the radius of a subgraph")
    parser.add_argument("--max-nodes", type=int, default=40, help="in a subgraph")
    parser.add_argument("--order", type=int, default=2, help="of UniversalConv")
    parser.add_argument("--budget", type=float, default=10_000, help="sum of n² in a batch")
    parser.add_argument("--width", type=int, default=32, help="channels in each layer")
    parser.add_argument("--epochs", type=int, default=6, help="passes over the training nodes")
    parser.add_argument("--lr", type=float, default=1e-2, help="Adam's initial learning rate")
    parser.add_argument("--seed", type=int, default=0, help="for the graph and the weights")
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    args = parser.parse_args()
    if min(args.roots, args.max_nodes, args.epochs) < 1 or args.nodes < 2 * args.roots + 36:
        parser.error("need --roots, --max-nodes and --epochs >= 1, and --nodes >= 2 * roots + 36")

    seed_everything(args.seed)
    graph = planted_rings(args.nodes)
    model = ConvNet(args.width, args.order).to(args.device)
    cost = model.convs[0].estimate_cost(graph.num_nodes)
    print(f"On all {graph.num_nodes} nodes at once, one layer would need {cost}.")

    roots = torch.randperm(graph.num_nodes)[: 2 * args.roots].tolist()
    subgraphs = [
        neighbourhood(graph, root, args.hops, args.max_nodes) for root in tqdm(roots, "subgraphs")
    ]
    train_set, test_set = subgraphs[: args.roots], subgraphs[args.roots :]
    train(model, train_set, args)

    commonest = graph.y[roots[: args.roots]].mode().values
    guess = (graph.y[roots[args.roots :]] == commonest).float().mean()
    print(f"\nAccuracy in percent on {len(test_set)} held-out nodes:\n")
    print(f"{'commonest class':<18}{100 * guess:5.1f}")
    print(f"{'UniversalConv':<18}{100 * accuracy(model, test_set, args):5.1f}")


if __name__ == "__main__":
    main()
