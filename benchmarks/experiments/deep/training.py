"""One loop for every model: train, keep the epoch that validates best, and test it once."""

import argparse
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from tqdm import tqdm

from benchmarks.experiments.deep.checkpoint import Checkpoint
from benchmarks.experiments.deep.muon import Muon
from benchmarks.experiments.deep.networks import NAMES, build

WARM_UP = 0.05
"""The share of the steps over which the rate rises. It then falls to zero."""


@dataclass
class Task:
    """Regression of ``y [rows, targets]``. Models learn it with mean 0 and variance 1."""

    train: Sequence[Data]
    val: Sequence[Data]
    test: Sequence[Data]
    level: str
    loss: Callable[[Tensor, Tensor], Tensor]
    errors: Callable[[Tensor, Tensor], Tensor]
    """From predictions and truths, one figure for each target."""

    def __post_init__(self) -> None:
        self.spread, self.centre = torch.std_mean(_truths(self.train), 0)


def mean_absolute_error(predicted: Tensor, truth: Tensor) -> Tensor:
    return (predicted - truth).abs().mean(0)


def error_over_variance(predicted: Tensor, truth: Tensor) -> Tensor:
    return (predicted - truth).square().mean(0) / truth.var(0, correction=0)


def compare(task: Task, title: str, targets: Sequence[str], args: argparse.Namespace) -> None:
    """Print a row for each model."""
    torch.set_flush_denormal(True)
    widths = [max(len(name), 8) + 2 for name in targets]
    header = "".join(name.rjust(width) for name, width in zip(targets, widths, strict=True))
    lines = [f"\n{title}\n{'':<20}{header}  validation  parameters  minutes"]
    for kind in args.models:
        model = build(kind, task.train[0], len(targets), task.level, args)
        state = fit(model, kind, task, args)
        errors = zip(evaluate(model, task, task.test, args).tolist(), widths, strict=True)
        lines.append(
            f"{NAMES[kind]:<20}{''.join(f'{error:{width}.4f}' for error, width in errors)}"
            f"{state['best_error']:12.4f}{sum(map(torch.numel, model.parameters())):12,}"
            f"{state['seconds'] / 60:9.1f}"
        )
    print("\n".join(lines))


def fit(model: torch.nn.Module, kind: str, task: Task, args: argparse.Namespace) -> dict[str, Any]:
    """Train what the checkpoint still lacks, and leave the best weights in the model."""
    settings = argparse.Namespace(**vars(args), training_graphs=len(task.train))
    checkpoint = Checkpoint(kind, [*task.train, *task.val], settings)
    optimizers = _optimizers(model, args)
    state = checkpoint.load() or {"epoch": 0, "seconds": 0.0, "best_error": inf}
    if state["epoch"]:
        for part, saved in zip([model, *optimizers], state["parts"], strict=True):
            part.load_state_dict(saved)
    epochs = range(state["epoch"], args.epochs)
    progress = tqdm(epochs, NAMES[kind], args.epochs, initial=state["epoch"], unit="epoch")
    for epoch in progress:
        start = time.perf_counter()
        loss = _train_epoch(model, optimizers, task, epoch, args)
        error = evaluate(model, task, task.val, args).mean().nan_to_num(inf, inf).item()
        if error < state["best_error"] or "best" not in state:
            state.update(best_error=error, best=deepcopy(model.state_dict()))
        state.update(epoch=epoch + 1, parts=[part.state_dict() for part in (model, *optimizers)])
        state["seconds"] += time.perf_counter() - start
        checkpoint.save(state)
        progress.set_postfix(loss=f"{loss:.4f}", val=f"{error:.4f}")
    model.load_state_dict(state["best"])
    return state


@torch.no_grad()
def evaluate(
    model: torch.nn.Module, task: Task, graphs: Sequence[Data], args: argparse.Namespace
) -> Tensor:
    model.eval()
    outputs = [model(data.to(args.device)) for data in DataLoader(graphs, args.batch_size)]
    return task.errors(torch.cat(outputs).cpu() * task.spread + task.centre, _truths(graphs))


def _optimizers(model: torch.nn.Module, args: argparse.Namespace) -> list[Optimizer]:
    """Muon takes the matrices whose sides are multiples of the width, and Adam the rest."""
    hidden, rest = [], []
    for weight in model.parameters():
        is_hidden = weight.dim() == 2 and not any(size % args.width for size in weight.shape)
        (hidden if is_hidden and args.optimizer == "muon" else rest).append(weight)
    adam = AdamW(rest, args.lr, weight_decay=args.weight_decay, fused=True)
    return [adam, Muon(hidden, 5 * args.lr, args.weight_decay)] if hidden else [adam]


def _train_epoch(
    model: torch.nn.Module,
    optimizers: Sequence[Optimizer],
    task: Task,
    epoch: int,
    args: argparse.Namespace,
) -> float:
    torch.manual_seed(hash((args.seed, epoch)))  # So that a resumed run gets the same batches.
    loader, total = DataLoader(task.train, args.batch_size, shuffle=True), 0
    model.train()
    for step, data in enumerate(loader):
        done = (epoch + (step + 0.5) / len(loader)) / args.epochs
        rate = min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        truth = ((data.y - task.centre) / task.spread).to(args.device)
        model.zero_grad()
        loss = task.loss(model(data.to(args.device)), truth)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * optimizer.defaults["lr"]
            optimizer.step()
        total += loss.detach()
    return float(total) / len(loader)


def _truths(graphs: Sequence[Data]) -> Tensor:
    return torch.cat([graph.y for graph in graphs])
