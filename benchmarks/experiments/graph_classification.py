"""Classify the graphs of a TUDataset, by stratified cross-validation, beside a GIN baseline.

Each fold in turn is the test set. The next fold chooses the epoch, and the rest train. Run the same
command again to resume it.
"""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch_geometric import seed_everything
from torch_geometric.datasets import TUDataset
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import Constant
from tqdm import tqdm

from benchmarks.experiments.conv_net import ConvNet
from benchmarks.experiments.deep.checkpoint import Checkpoint
from pyg_univgnn.nn import IGN, PPGN, KroneckerGNN, UniversalGNN

DEEP = {"kronecker": KroneckerGNN, "ign": IGN, "ppgn": PPGN}
MODELS = {"gin": "GINConv", "conv": "UniversalConv", "paper": "UniversalGNN"}
MODELS |= {kind: model.__name__ for kind, model in DEEP.items()}


def build(kind: str, dataset: TUDataset, args: argparse.Namespace) -> torch.nn.Module:
    channels = dataset.num_features, args.width, dataset.num_classes
    if kind in DEEP:
        options = {"order": args.order} if kind == "kronecker" else {}
        return DEEP[kind](*channels[:2], 3, dataset.num_classes, level="graph", **options)
    if kind == "paper":
        return UniversalGNN(*channels, order=args.order, level="graph")
    return ConvNet(*channels, order=args.order if kind == "conv" else None, level="graph")


def stratified_folds(labels: torch.Tensor, count: int) -> torch.Tensor:
    """Each graph's fold: shuffle, sort by class, and deal."""
    shuffled = torch.randperm(len(labels))
    return shuffled[labels[shuffled].argsort(stable=True)].argsort() % count


def train(
    model: torch.nn.Module, loader: DataLoader, optimizer: torch.optim.Optimizer, device: str
) -> None:
    model.train()
    for data in loader:
        data = data.to(device)
        optimizer.zero_grad()
        cross_entropy(model(data.x, data.edge_index, batch=data.batch), data.y).backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model: torch.nn.Module, loader: DataLoader, device: str) -> tuple[float, float]:
    """Accuracy in percent, and the negative loss to break its ties."""
    model.eval()
    correct = loss = 0.0
    for data in loader:
        data = data.to(device)
        out = model(data.x, data.edge_index, batch=data.batch)
        correct += (out.argmax(1) == data.y).sum().item()
        loss += cross_entropy(out, data.y, reduction="sum").item()
    return 100 * correct / len(loader.dataset), -loss


def run_fold(
    kind: str, dataset: TUDataset, folds: torch.Tensor, fold: int, args: argparse.Namespace
) -> float:
    """Test accuracy at the epoch that did best on the validation fold."""
    is_test, is_val = folds == fold, folds == (fold + 1) % args.folds
    train_loader = DataLoader(dataset[~is_test & ~is_val], args.batch_size, shuffle=True)
    val_loader = DataLoader(dataset[is_val], args.batch_size)
    test_loader = DataLoader(dataset[is_test], args.batch_size)

    seed_everything(args.seed + fold)
    model = build(kind, dataset, args).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    settings = argparse.Namespace(**vars(args) | {"fold": fold, "runs": None})
    checkpoint = Checkpoint(kind, dataset, settings)
    state = checkpoint.load() or {"epoch": 0, "best": (-1.0, 0.0), "test": 0.0}
    if state["epoch"]:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["random"])
    epochs, title = range(state["epoch"], args.epochs), f"fold {fold} {MODELS[kind]}"
    for epoch in (progress := tqdm(epochs, title, args.epochs, leave=False, initial=epochs.start)):
        train(model, train_loader, optimizer, args.device)
        score = evaluate(model, val_loader, args.device)
        if score > state["best"]:
            state.update(best=score, test=evaluate(model, test_loader, args.device)[0])
        state.update(model=model.state_dict(), optimizer=optimizer.state_dict())
        checkpoint.save(state | {"epoch": epoch + 1, "random": torch.get_rng_state()})
        progress.set_postfix(val=f"{score[0]:.1f}%")
    return state["test"]


def summary(values: torch.Tensor) -> str:
    if len(values) == 1:
        return f"{values.item():.1f}"
    return f"{values.mean():.1f} +- {values.std() / len(values) ** 0.5:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--dataset", default="MUTAG", help="a TUDataset for classification")
    parser.add_argument("--root", default="data/TU", help="where it is, or is downloaded to")
    parser.add_argument("--node-attr", action="store_true", help="add continuous node attributes")
    parser.add_argument(
        "--models",
        nargs="+",
        choices=MODELS,
        default=["gin", "conv", "paper"],
        help="conv is UniversalConv. All have three layers, but for the paper's UniversalGNN",
    )
    parser.add_argument("--order", type=int, default=2, help="of conv, paper and kronecker")
    parser.add_argument("--width", type=int, default=32, help="channels in each layer")
    parser.add_argument("--folds", type=int, default=10, help="parts to split the graphs into")
    parser.add_argument("--runs", type=int, help="test on this many of the folds, not on all")
    parser.add_argument("--epochs", type=int, default=50, help="for each model and fold")
    parser.add_argument("--batch-size", type=int, default=32, help="graphs in a step")
    parser.add_argument("--lr", type=float, default=3e-3, help="Adam's learning rate")
    parser.add_argument("--seed", type=int, default=0, help="for the folds and the weights")
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    parser.add_argument("--out", type=Path, default=Path("runs/tu"), help="for checkpoints")
    args = parser.parse_args()
    if "kronecker" in args.models and args.order not in (3, 4):
        parser.error("kronecker needs --order 3 or --order 4")
    runs = args.folds if args.runs is None else args.runs
    if args.folds < 3 or not 1 <= runs <= args.folds or args.epochs < 1:
        parser.error("need --folds >= 3, --runs from 1 to --folds, and --epochs >= 1")

    dataset = TUDataset(args.root, args.dataset, use_node_attr=args.node_attr)
    if dataset.y is None or dataset.y.is_floating_point() or len(dataset.y) != len(dataset):
        parser.error(f"--dataset {args.dataset} does not have one class label for each graph")
    if args.folds > len(dataset):
        parser.error(f"--folds is {args.folds}, but there are only {len(dataset)} graphs")
    if dataset.num_features == 0:
        dataset.transform = Constant()
    seed_everything(args.seed)
    folds = stratified_folds(dataset.y, args.folds)

    results: dict[str, list[float]] = {kind: [] for kind in args.models}
    for fold in range(runs):
        for kind, accuracies in results.items():
            accuracies.append(run_fold(kind, dataset, folds, fold, args))
        scores = ", ".join(f"{MODELS[kind]} {row[-1]:.1f}" for kind, row in results.items())
        print(f"fold {fold}: {scores}", flush=True)

    print(f"\n{args.dataset}, order {args.order}: test accuracy in %, mean +- standard error")
    for kind, accuracies in results.items():
        line = f"{MODELS[kind]:<14} {summary(torch.tensor(accuracies))}"
        if kind != "gin" and "gin" in results:
            gains = torch.tensor(accuracies) - torch.tensor(results["gin"])
            line += f"   (minus GINConv: {summary(gains)})"
        print(line)


if __name__ == "__main__":
    main()
