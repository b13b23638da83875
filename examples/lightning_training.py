"""Count triangles, with checkpoints, progress and several devices from Lightning.

Run it again, or with more --epochs, to resume.
"""

import argparse
from pathlib import Path

import lightning
import networkx as nx
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data
from torch_geometric.utils import from_networkx

from pyg_univgnn.loader import BudgetBatchSampler
from pyg_univgnn.nn import KroneckerGNN
from pyg_univgnn.transforms import Prepare

HOPS, NODES_IN_A_BATCH = 2, 256


def random_graph(seed: int) -> Data:
    graph = nx.random_regular_graph(4, 10 + seed % 15, seed)
    triangles = torch.tensor([[float(count)] for count in nx.triangles(graph).values()])
    return Data(torch.ones(len(graph), 1), from_networkx(graph).edge_index, y=triangles)


class Counter(lightning.LightningModule):
    def __init__(self, width: int, layers: int, lr: float, graphs: int, seed: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = KroneckerGNN(1, width, layers, 1, hops=HOPS, node_channels=0)

    def forward(self, data: Batch) -> Tensor:
        return self.model(data.x, data.edge_index, batch=data.batch, batch_size=data.num_graphs)

    def training_step(self, data: Batch) -> Tensor:
        return mse_loss(self(data), data.y)

    def validation_step(self, data: Batch) -> None:
        error = mse_loss(self(data), data.y)
        self.log("validation MSE", error, prog_bar=True, batch_size=data.num_nodes, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams.lr)

    def train_dataloader(self) -> DataLoader:
        return self.loader(range(self.hparams.graphs), shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self.loader(range(self.hparams.graphs, 2 * self.hparams.graphs), shuffle=False)

    def loader(self, seeds: range, shuffle: bool) -> DataLoader:
        """Built here, so that the sampler knows the ranks. A GPU never waits on ``Prepare``."""
        graphs = list(map(random_graph, seeds))
        sampler = BudgetBatchSampler(graphs, NODES_IN_A_BATCH, 1, shuffle, self.hparams.seed)
        return DataLoader(graphs, batch_sampler=sampler, collate_fn=Prepare(hops=HOPS))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--graphs", type=int, default=400, help="to train on, and to validate on")
    option("--width", type=int, default=16, help="channels of the pairs")
    option("--layers", type=int, default=2, help="of the model")
    option("--epochs", type=int, default=10, help="in all")
    option("--lr", type=float, default=0.003, help="Adam's learning rate")
    option("--seed", type=int, default=0, help="for the weights and the batches")
    option("--accelerator", default="cpu", help="such as cpu or cuda")
    option("--devices", type=int, default=1, help="processes on each machine")
    option("--machines", type=int, default=1, help="Lightning's num_nodes")
    option("--out", type=Path, default=Path("runs/lightning"), help="for checkpoints")
    args = parser.parse_args()

    lightning.seed_everything(args.seed)
    settings = args.width, args.layers, args.lr, args.graphs, args.seed
    folder = args.out / "-".join(map(str, settings))
    trainer = lightning.Trainer(
        accelerator=args.accelerator,
        devices=args.devices,
        num_nodes=args.machines,
        max_epochs=args.epochs,
        callbacks=ModelCheckpoint(folder, "last", enable_version_counter=False),
        logger=False,
        use_distributed_sampler=False,  # Ours shares the batches itself.
    )
    model, last = Counter(*settings), folder / "last.ckpt"
    trainer.fit(model, ckpt_path=last if last.exists() else None)
    (result,) = trainer.validate(model, verbose=False)
    trainer.print(f"\nvalidation MSE {result['validation MSE']:.4f}")


if __name__ == "__main__":
    main()
