"""Learn the share of node pairs that lie in some hyperedge of a 3-uniform hypergraph."""

import argparse
import random
from itertools import combinations
from math import comb

import torch
from torch.nn.functional import mse_loss
from torch_geometric import seed_everything
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from tqdm import trange

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import UniversalLayer


def random_hypergraph() -> Data:
    """Between 6 and 9 nodes, and one hyperedge more than that."""
    n = random.randint(6, 9)
    hyperedges = random.sample(list(combinations(range(n), 3)), n + 1)
    covered = {pair for nodes in hyperedges for pair in combinations(nodes, 2)}
    incidences = [(node, place) for place, nodes in enumerate(hyperedges) for node in nodes]
    return Data(
        edge_index=torch.tensor(incidences).t(),
        num_nodes=n,
        y=torch.tensor([[len(covered) / comb(n, 2)]]),
        trivial=torch.eye(4)[None, n - 6],
    )


def predict(network: UniversalLayer, data: Batch) -> torch.Tensor:
    # For a Data with a [3, M] hyperedge_index, from_hyperedges gives the same tensor.
    tensors = GraphTensor.from_incidence(None, data.edge_index, batch=data.batch, order=3)
    return network(tensors).values


def fit(network: UniversalLayer, name: str, samples: list[Data], args: argparse.Namespace) -> None:
    loader = DataLoader(samples, batch_size=25, shuffle=True)
    optimizer = torch.optim.Adam(network.parameters(), args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    for _ in trange(args.epochs, desc=f"{name:<20}", unit="epoch"):
        for data in loader:
            optimizer.zero_grad()
            mse_loss(predict(network, data.to(args.device)), data.y).backward()
            optimizer.step()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--samples", type=int, default=1000, help="to train on, and to test on")
    parser.add_argument("--epochs", type=int, default=15, help="for each network")
    parser.add_argument("--lr", type=float, default=0.03, help="Adam's initial learning rate")
    parser.add_argument("--seed", type=int, default=0, help="for the data and the weights")
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    args = parser.parse_args()
    if args.samples < 10 or args.epochs < 1:
        parser.error("--samples must be at least 10, and --epochs at least 1")

    seed_everything(args.seed)
    train, test = ([random_hypergraph() for _ in range(args.samples)] for _ in range(2))
    spread, centre = torch.std_mean(torch.cat([sample.y for sample in train]))
    for sample in train + test:
        sample.y = (sample.y - centre) / spread
    seen, held_out = (Batch.from_data_list(samples) for samples in (train, test))

    print("The baseline is the mean among hypergraphs with as many nodes and hyperedges.")
    predictions = {"baseline": held_out.trivial @ torch.linalg.lstsq(seen.trivial, seen.y).solution}
    networks = {
        f"order {k}": UniversalLayer(1, 16, 1, in_order=3, order=k, act="relu") for k in (1, 2)
    }
    for name, network in networks.items():
        seed_everything(args.seed)
        network.to(args.device).reset_parameters()
        fit(network, name, train, args)
        with torch.no_grad():
            outputs = [predict(network, data.to(args.device)) for data in DataLoader(test, 100)]
        predictions[name] = torch.cat(outputs).cpu()

    print(f"\n{'':<20}test MSE / variance")
    for name, predicted in predictions.items():
        print(f"{name:<20}{mse_loss(predicted, held_out.y) / held_out.y.var(correction=0):>19.4f}")


if __name__ == "__main__":
    main()
