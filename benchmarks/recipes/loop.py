"""What all recipes share: the choice of an epoch on validation data, and the scores."""

from collections.abc import Callable, Iterable
from operator import itemgetter

import torch
from scipy.stats import mannwhitneyu
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

Wrap = Callable[..., Module]
"""Takes a convolution, and ``edge_dim=`` if that reads features of edges."""

Scores = tuple[float, float]
"""On the validation data and on the test data."""


def bare(conv: Module, edge_dim: int | None = None) -> Module:
    return conv


def best_epoch(
    model: Module,
    optimizer: Optimizer,
    epochs: int,
    losses: Callable[[], Iterable[Tensor]],
    evaluate: Callable[[], Scores],
    best: Callable[..., Scores] = max,
    every: int = 1,
) -> Scores:
    """Return the scores of the first epoch that validates best. ``losses`` gives one epoch's."""
    history = []
    for epoch in range(1, epochs + 1):
        model.train()
        for loss in losses():
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if epoch % every == 0 or epoch == epochs:
            model.eval()
            with torch.no_grad():
                history.append(evaluate())
    return best(history, key=itemgetter(0))


def accuracy(logits: Tensor, labels: Tensor) -> float:
    return 100 * (logits.argmax(1) == labels).float().mean().item()


def auc(scores: Tensor, labels: Tensor) -> float:
    """Return how often, in percent, a positive scores above a negative."""
    positives, negatives = scores[labels == 1], scores[labels == 0]
    wins = mannwhitneyu(positives, negatives).statistic
    return 100 * float(wins) / (len(positives) * len(negatives))
