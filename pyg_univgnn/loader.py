"""Batches of equal work, where a fixed number of graphs would vary with their sizes."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from heapq import heapify, heappop, heappush
from itertools import accumulate
from math import ceil
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import Dataset, IterableDataset, Sampler

from pyg_univgnn._algebra.options import check_count, check_positive

Batches = list[list[int]]

_TRIAL_SHUFFLES = 6
"""Shuffles that settle ``len``. The most batches that one needs suffice for most others too."""

_SHUFFLES_PER_EPOCH = 50
"""Shuffles that an epoch tries to fit into ``len``, before it reuses the batches of a trial."""

__all__ = ["BudgetBatchSampler"]


class BudgetBatchSampler(Sampler[list[int]]):
    """Batches in which the sum of n^``order`` over the graphs is at most ``budget``.

    Pass it as ``DataLoader(dataset, batch_sampler=...)``. Each graph comes exactly once an epoch,
    on one rank, and one that is over the budget comes alone. ``len`` is exact, and the same in
    every epoch and on every rank: the costliest batches are split until it is.

    Args:
        dataset: The graphs, which are read once for their ``num_nodes``, or those numbers.
        budget: The largest sum of n^``order`` in a batch.
        order: 2 evens out a layer's memory, and the layer's own order its work.
        shuffle: Whether to draw another order of the graphs for each pass; see :meth:`set_epoch`.
        seed: Of the shuffles. It must be the same on every rank.
        num_replicas: The number of ranks; by default that of ``torch.distributed``, or 1.
        rank: This process's, with the same default.

    >>> list(BudgetBatchSampler([3, 4, 9, 1, 2], budget=25))
    [[0, 1], [2], [3, 4]]
    """

    _counts_passes = True
    """Whether each pass begins the next epoch, as it does until ``set_epoch`` is called."""

    def __init__(
        self,
        dataset: Dataset[Any] | Sequence[Any],
        budget: float,
        order: int = 2,
        shuffle: bool = False,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        self.budget, self.order = check_positive("budget", budget), check_count("order", order)
        self.shuffle, self.seed, self.epoch = shuffle, check_count("seed", seed), 0
        self.num_replicas, self.rank = _check_ranks(num_replicas, rank)
        self._costs = [n**self.order for n in _sizes(dataset)]

        # A learning-rate schedule needs one length for all epochs, so settle it here.
        max_batches = len(self._costs) - len(self._costs) % self.num_replicas
        trials = (self._pack(self._order(0, t)) for t in range(_TRIAL_SHUFFLES if shuffle else 1))
        packing = max((cut for cut in trials if len(cut) <= max_batches), key=len, default=None)
        if packing is None:
            # Nearly every graph is alone, so bring the smallest together.
            packing = self._pack(sorted(range(len(self._costs)), key=self._costs.__getitem__))
        self._sure_packing, self._steps = packing, ceil(len(packing) / self.num_replicas)
        if len(packing) > max_batches:
            raise ValueError(
                f"{len(self._costs)} graphs are too few for {self.num_replicas} ranks to take "
                f"{self._steps} steps each, which budget={budget} needs; "
                f"raise budget, or lower num_replicas"
            )

    def set_epoch(self, epoch: int) -> None:
        """Give every pass this epoch's order, until the next call.

        If it is never called, each pass that begins is the next epoch, so all ranks must begin
        equally many.
        """
        self.epoch, self._counts_passes = check_count("epoch", epoch), False

    @cached_property
    def sampler(self) -> SimpleNamespace:
        """Where Lightning looks for ``set_epoch``, so that a resumed run goes on to new orders."""
        return SimpleNamespace(set_epoch=self._count_from)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[int]]:
        return self._next_pass() if self.shuffle and self._counts_passes else self._pass(self.epoch)

    def _count_from(self, epoch: int) -> None:
        if self._counts_passes:
            self.epoch = epoch

    def _next_pass(self) -> Iterator[list[int]]:
        """Yield the next epoch, counted when first read: with workers, one pass is never read."""
        self.epoch += 1
        yield from self._pass(self.epoch - 1)

    def _pass(self, epoch: int) -> Iterator[list[int]]:
        """Return this rank's batches, from the first shuffle that needs no more than ``len``."""
        count = self._steps * self.num_replicas
        trials = range(_SHUFFLES_PER_EPOCH if self.shuffle else 0)
        packings = (self._pack(self._order(epoch, trial)) for trial in trials)
        batches = next((packing for packing in packings if len(packing) <= count), None)
        if batches is None:
            batches = self._shuffled([list(batch) for batch in self._sure_packing], epoch, 0)
        return iter(self._split(batches, count)[self.rank :: self.num_replicas])

    def _order(self, epoch: int, trial: int) -> list[int]:
        return self._shuffled(list(range(len(self._costs))), epoch, trial)

    def _shuffled(self, items: list[Any], epoch: int, trial: int) -> list[Any]:
        if self.shuffle:
            np.random.default_rng([self.seed, epoch, trial]).shuffle(items)
        return items

    def _pack(self, graphs: list[int]) -> Batches:
        """Return these graphs, in their order, cut into the longest runs that fit the budget."""
        spent = list(accumulate((self._costs[graph] for graph in graphs), initial=0))
        budget = int(min(self.budget, spent[-1]))  # A float would round the sums.
        batches, start = [], 0
        while start < len(graphs):
            stop = max(bisect_right(spent, spent[start] + budget) - 1, start + 1)
            batches.append(graphs[start:stop])
            start = stop
        return batches

    def _split(self, batches: Batches, count: int) -> Batches:
        """Return ``count`` batches, by halving the costliest of several graphs again and again."""

        def entry(place: int, batch: list[int]) -> tuple[bool, int, int, list[int]]:
            """Return an entry of the heap. ``place`` is that of the batch's first graph."""
            return len(batch) == 1, -sum(self._costs[graph] for graph in batch), place, batch

        places = accumulate(map(len, batches), initial=0)
        heap = [entry(place, batch) for place, batch in zip(places, batches, strict=False)]
        heapify(heap)
        while len(heap) < count:
            *_, place, batch = heappop(heap)
            half = len(batch) // 2
            heappush(heap, entry(place, batch[:half]))
            heappush(heap, entry(place + half, batch[half:]))
        return [batch for *_, batch in sorted(heap, key=lambda entry: entry[2])]


def _sizes(dataset: Any) -> list[int]:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(f"dataset is a {type(dataset).__name__}, expected one with an index")
    graphs = dataset.tolist() if hasattr(dataset, "tolist") else dataset
    sizes = []
    for place in range(len(graphs)):
        graph = graphs[place]
        size = graph if hasattr(type(graph), "__index__") else getattr(graph, "num_nodes", None)
        if size is None:
            raise TypeError(
                f"dataset[{place}] is a {type(graph).__name__} with no num_nodes; "
                f"set it, or pass the list of the graphs' sizes as dataset"
            )
        sizes.append(check_count(f"the size of dataset[{place}]", size))
    return sizes


def _check_ranks(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    distributed = dist.is_available() and dist.is_initialized()
    if num_replicas is None:
        num_replicas = dist.get_world_size() if distributed else 1
    if check_count("num_replicas", num_replicas, 1) == 1 and rank is None:
        rank = 0
    if rank is None and not distributed:
        raise ValueError(
            f"num_replicas is {num_replicas} but rank is None; "
            f"pass rank, or call torch.distributed.init_process_group first"
        )
    rank = check_count("rank", dist.get_rank() if rank is None else rank)
    if rank >= num_replicas:
        raise ValueError(f"rank is {rank}, expected less than num_replicas, {num_replicas}")
    return num_replicas, rank
