"""Learn the mean distance between the points of a set, which is a tensor of order 1."""

import argparse
import random

import torch
from torch.nn.functional import mse_loss
from torch_geometric import seed_everything
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from tqdm import trange

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import UniversalLayer


def random_set() -> Data:
    """Between 4 and 16 points, in a cloud of random place and extent."""
    n = random.randint(4, 16)
    points = torch.randn(2) + 2 * torch.rand(2) * torch.randn(n, 2)
    return Data(
        x=points,
        y=torch.cdist(points, points).mean().view(1, 1),
        trivial=torch.tensor([[1, n, *points.mean(0)]]),
    )


def predict(network: UniversalLayer, data: Batch) -> torch.Tensor:
    tensors = GraphTensor.from_set(data.x, data.batch)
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
    train, test = ([random_set() for _ in range(args.samples)] for _ in range(2))
    spread, centre = torch.std_mean(torch.cat([sample.y for sample in train]))
    for sample in train + test:
        sample.y = (sample.y - centre) / spread
    seen, held_out = (Batch.from_data_list(samples) for samples in (train, test))

    print("The baseline is linear in the number of points and in their centre.")
    predictions = {"baseline": held_out.trivial @ torch.linalg.lstsq(seen.trivial, seen.y).solution}
    networks = {
        "order 1": UniversalLayer(2, 32, 1, in_order=1, order=1, act="cos"),
        "orders 1 and 2": UniversalLayer(2, (16, 16), 1, in_order=1, order=(1, 2), act="cos"),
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
