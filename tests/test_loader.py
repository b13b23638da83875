import pickle
import random
from math import inf

import pytest
import torch
from helpers import random_graph
from torch_geometric.data import Data
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader

from pyg_univgnn import loader
from pyg_univgnn.loader import BudgetBatchSampler


@pytest.mark.parametrize("attempts", [0, loader._SHUFFLES_PER_EPOCH])
@pytest.mark.parametrize("seed", range(40))
def test_ranks_share_every_graph_once_in_equal_steps(seed, attempts, monkeypatch):
    monkeypatch.setattr(loader, "_SHUFFLES_PER_EPOCH", attempts)
    draw = random.Random(seed)
    sizes = draw.choices([0, 1, 2, 3, 5, 8, 30], k=draw.randint(30, 90))
    order, ranks, shuffle = draw.randint(1, 3), draw.randint(1, 4), draw.random() < 0.7
    budget = draw.randint(8, 14) ** order
    samplers = [
        BudgetBatchSampler(sizes, budget, order, shuffle, seed, ranks, rank)
        for rank in range(ranks)
    ]
    steps = len(samplers[0])
    for epoch in range(4):
        batches = []
        for sampler in samplers:
            sampler.set_epoch(epoch)
            assert len(sampler) == len(list(sampler)) == steps
            batches += sampler
        assert sorted(graph for batch in batches for graph in batch) == list(range(len(sizes)))
        for batch in batches:
            assert batch
            assert len(batch) == 1 or sum(sizes[graph] ** order for graph in batch) <= budget


def test_unshuffled_batches_are_the_longest_runs_that_fit():
    assert list(BudgetBatchSampler([2, 2, 1, 0, 9, 0, 2], 16, 3)) == [[0, 1], [2, 3], [4], [5, 6]]
    assert list(BudgetBatchSampler(torch.tensor([10**9] * 3), inf, 3)) == [[0, 1, 2]]
    assert list(BudgetBatchSampler([], 1, shuffle=True)) == []


def test_the_costliest_batch_is_split_to_even_out_the_ranks():
    shares = [list(BudgetBatchSampler([2, 2, 3, 3, 9], 6, 1, False, 0, 2, rank)) for rank in (0, 1)]
    assert shares == [[[0, 1], [3]], [[2], [4]]]


def test_small_graphs_are_brought_together_if_ranks_need_that():
    sizes = list(torch.tensor([5, 1, 5, 1, 5]))
    shares = [list(BudgetBatchSampler(sizes, 25, num_replicas=2, rank=rank)) for rank in (0, 1)]
    assert shares == [[[1, 3], [2]], [[0], [4]]]


def test_shuffles_follow_the_seed_and_the_epoch_alone():
    sizes = [n % 7 + 1 for n in range(200)]

    def batches(seed, epoch):
        sampler = BudgetBatchSampler(sizes, 100, shuffle=True, seed=seed)
        sampler.set_epoch(epoch)
        return frozenset(map(frozenset, sampler))

    state = torch.get_rng_state()
    assert batches(0, 1) == batches(0, 1)
    assert len({batches(seed, epoch) for seed in range(3) for epoch in range(3)}) == 9
    assert len(batches(0, 1)) < 1.3 * sum(n**2 for n in sizes) / 100
    assert torch.equal(state, torch.get_rng_state())


def shuffled(rank=0, ranks=1):
    return BudgetBatchSampler([n % 7 + 1 for n in range(40)], 100, 2, True, 0, ranks, rank)


def epochs(count, **options):
    sampler = shuffled(**options)
    return [sampler.set_epoch(epoch) or list(sampler) for epoch in range(count)]


@pytest.mark.parametrize("rank", range(3))
def test_each_pass_is_the_next_epoch(rank):
    sampler = shuffled(rank, 3)
    passes = [list(sampler) for _ in range(4)]
    assert passes == epochs(4, rank=rank, ranks=3)
    assert len(set(map(str, passes))) == 4
    assert set(map(len, passes)) == {len(sampler)}


def test_a_pass_counts_once_it_has_begun():
    sampler = shuffled()
    iter(sampler)
    assert [next(iter(sampler)) for _ in range(3)] == [batches[0] for batches in epochs(3)]
    assert list(pickle.loads(pickle.dumps(sampler))) == epochs(4)[3]


def test_set_epoch_holds_until_it_is_called_again():
    sampler = shuffled()
    list(sampler)
    sampler.set_epoch(2)
    assert list(sampler) == list(sampler) == epochs(3)[2]
    begun = iter(sampler)
    sampler.set_epoch(1)
    sampler.sampler.set_epoch(0)
    assert [list(sampler), list(begun)] == epochs(3)[1:]


@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_workers_do_not_change_the_orders(options):
    batches = DataLoader(range(40), batch_sampler=shuffled(), **options)
    assert [[batch.tolist() for batch in batches] for _ in range(3)] == epochs(3)


# Lightning's advice on workers and folders, and its own use of torch.
@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("reload_every", [0, 1])
def test_lightning_gets_a_new_order_each_epoch_and_after_resuming(reload_every, tmp_path):
    lightning = pytest.importorskip("lightning")
    seen = [[] for _ in range(4)]

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def train_dataloader(self):
            return DataLoader(range(40), batch_sampler=shuffled())

        def training_step(self, batch):
            seen[self.current_epoch].append(batch.tolist())
            return self.weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    for last, start in ((2, None), (4, tmp_path / "run.ckpt")):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=last,
            barebones=True,
            default_root_dir=tmp_path,
            reload_dataloaders_every_n_epochs=reload_every,
        )
        trainer.fit(Recorder(), ckpt_path=start)
        trainer.save_checkpoint(tmp_path / "run.ckpt")
    assert [*seen, *(list(trainer.train_dataloader.batch_sampler) for _ in range(2))] == epochs(6)


def test_a_data_loader_gets_the_sizes_after_transforms_and_indexing():
    def doubled(graph):
        return random_graph(2 * graph.num_nodes)

    dataset = FakeDataset(30, avg_num_nodes=8, transform=doubled).shuffle()[:20]
    batches = DataLoader(dataset, batch_sampler=BudgetBatchSampler(dataset, 900, shuffle=True))
    sizes = [data.ptr.diff() for data in batches]
    assert len(sizes) == len(batches)
    assert sorted(torch.cat(sizes).tolist()) == sorted(graph.num_nodes for graph in dataset)
    assert all(each.square().sum() <= 900 for each in sizes)


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "^budget is 0"),
        ({"budget": "1e6"}, "^budget is '1e6'"),
        ({"order": 1.5}, "^order is 1.5"),
        ({"dataset": [3, -1]}, r"dataset\[1\] is -1"),
        ({"dataset": [(Data(num_nodes=1), 0)]}, r"^dataset\[0\] is a tuple"),
        ({"dataset": iter([1])}, "^dataset is a list_iterator"),
        ({"num_replicas": 2}, "rank is None"),
        ({"num_replicas": 2, "rank": 2}, "^rank is 2"),
        ({"num_replicas": 2, "rank": 0}, "^3 graphs are too few for 2 ranks"),
        ({"num_replicas": 4, "rank": 0, "budget": inf}, "^3 graphs are too few for 4 ranks"),
    ],
)
def test_refusals_name_the_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        BudgetBatchSampler(**{"dataset": [3, 3, 3], "budget": 9} | options)
