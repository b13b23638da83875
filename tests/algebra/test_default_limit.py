"""The default limit on memory is what the process, or the device, has left."""

import re
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from helpers import LiveBytes, random_batch, run_python
from torch_geometric.data import Data

from pyg_univgnn import Cost, Footprint, set_backend, set_limits
from pyg_univgnn._algebra import host, limits
from pyg_univgnn._algebra.cost import Reach
from pyg_univgnn._algebra.limits import check_cost
from pyg_univgnn._batch.memory import gauge_of
from pyg_univgnn._batch.tables import Mirror
from pyg_univgnn._kernels import memory
from pyg_univgnn._ops import admission
from pyg_univgnn._ops.admission import Request
from pyg_univgnn._ops.support import TABLES, search
from pyg_univgnn.nn import KroneckerConv, KroneckerGNN
from pyg_univgnn.transforms import Prepare

GB = 10**9
on_linux = pytest.mark.skipif(not psutil.LINUX, reason="needs Linux")


@pytest.fixture(autouse=True)
def fixed_memory_limit():
    """In place of the fixture that fixes it for every other test."""
    yield
    for cached in limits._recent_room, host._cgroup_caps, gauge_of:
        cached.cache_clear()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A Linux machine of 64 GB, of which the process holds 1 GB. A test may change it."""
    state = SimpleNamespace(total=64 * GB, available=60 * GB, rss=GB, vms=3 * GB, data=2 * GB)
    state.caps, state.reusable, state.readings, state.time = {}, 0, 0, 0

    def process():
        state.readings += 1
        return SimpleNamespace(
            memory_info=lambda: state, rlimit=lambda name: (state.caps.get(name, -1), -1)
        )

    system = SimpleNamespace(Process=process, virtual_memory=lambda: state, Error=psutil.Error)
    vars(system).update(LINUX=True, RLIMIT_AS="AS", RLIMIT_DATA="DATA")
    monkeypatch.setattr(host, "psutil", system)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "reusable_bytes", lambda: state.reusable)
    monkeypatch.setattr(limits, "monotonic", lambda: state.time)
    monkeypatch.setattr(limits, "_admitted", {})
    for cached in limits._recent_room, host._cgroup_caps, gauge_of:
        cached.cache_clear()
    return state


def limit(device="cpu"):
    """As the error states it."""
    with pytest.raises(ValueError, match="limit on memory") as error:
        check_cost(Cost(10**15), "this", gauge=gauge_of(device))
    return re.search(r"memory is (.*)\. You can", str(error.value))[1]


def test_physical_memory(machine):
    assert limit() == "60 GB (what is left of the machine's 64 GB)"
    check_cost(Cost(59 * GB), "this")
    host.psutil.LINUX = False
    assert limit() == "63 GB (what is left of the machine's 64 GB)"


@pytest.mark.parametrize(("name", "left"), [("AS", 2), ("DATA", 3)])
def test_a_resource_limit_less_what_is_mapped(name, left, machine):
    check_cost(Cost(10 * GB), "this")
    machine.caps[name] = 5 * GB
    assert limit() == f"{left} GB (what is left of the 5 GB of RLIMIT_{name})"


V1 = f"rss 0\nshmem 7\ntotal_cache {5 * GB}\ntotal_rss {2 * GB}\ntotal_rss_huge {GB}\n"
V1 += f"total_shmem {GB}\n"
V2 = f"anon {2 * GB}\nfile {5 * GB}\nshmem {GB}\nanon_thp {GB}\ninactive_anon {GB}\n"


@pytest.mark.parametrize(
    ("membership", "files", "left"),
    [
        ("0::/", {"memory.max": 8 * GB, "memory.stat": V2}, 5),
        ("0::/", {"memory.max": 8 * GB}, 7),
        ("0::/", {"memory.max": "max", "memory.stat": V2}, 60),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 8 * GB}, 7),
        ("0::/job/step", {"job/step/memory.max": 4 * GB, "job/memory.max": 8 * GB}, 3),
        ("0::/mine", {"other/memory.max": 4 * GB}, 60),
        ("4:memory:/docker/1\n0::/", {"memory/memory.limit_in_bytes": 8 * GB}, 7),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 60),
        (
            "5:cpu:/other\n4:cpuset,memory:/job/step",
            {"memory/job/memory.limit_in_bytes": 8 * GB, "memory/job/memory.stat": V1},
            5,
        ),
    ],
)
def test_a_cgroup_less_what_it_holds_but_its_page_cache(membership, files, left, machine, tmp_path):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert limit().startswith(f"{left} GB")
    assert ("GB of the cgroup" in limit()) == (left < 60)


def test_set_limits_overrides_it_until_the_end_of_with(machine):
    machine.available = 2 * GB
    with set_limits(memory=100 * GB):
        check_cost(Cost(99 * GB), "this")
        assert limit() == "100 GB (from set_limits)"
    machine.available = 3 * GB
    assert limit().startswith("3 GB")


@pytest.mark.parametrize(
    ("available", "reusable", "fits"),
    [(1, 9, True), (7, 0, True), (1, None, True), (5, 0, False)],
    ids=["kept by malloc", "an optimiser's state", "another allocator", "really taken"],
)
def test_a_step_that_fitted_fits_again(available, reusable, fits, machine):
    machine.available = 10 * GB
    check_cost(Cost(10 * GB), "this")
    machine.available, machine.reusable = available * GB, reusable and reusable * GB
    assert limit().startswith("10 GB" if fits else "7.5 GB")


def test_small_calls_seldom_ask_the_system(machine):
    model, data = KroneckerGNN(3, 64, 2).double(), random_batch([20] * 8)
    model(data.x, data.edge_index, batch=data.batch)
    first = machine.readings
    model(data.x, data.edge_index, batch=data.batch)
    assert 0 < first == machine.readings
    machine.available, machine.time = 0, 1
    check_cost(Cost(10**6), "this")
    assert machine.readings == first
    with pytest.raises(ValueError, match="the machine's"):
        model(data.x, data.edge_index, batch=data.batch)


@pytest.fixture
def cuda(monkeypatch, machine):
    """Two devices. Torch has reserved 6 GB of each, and tensors take 2 GB of that."""
    fractions = [1.0, 1.0]
    answers = {
        "current_device": lambda: 0,
        "mem_get_info": [(70 * GB, 80 * GB), (GB, 8 * GB)].__getitem__,
        "memory_reserved": lambda index: 6 * GB,
        "memory_allocated": lambda index: 2 * GB,
        "get_per_process_memory_fraction": fractions.__getitem__,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer, raising=False)
    return fractions


def test_each_cuda_device_has_its_own(cuda, monkeypatch):
    assert limit("cuda") == "74 GB (what is left of the 80 GB of cuda)"
    assert limit("cuda:1") == "5 GB (what is left of the 8 GB of cuda:1)"
    cuda[0] = 0.25
    assert limit("cuda:0").startswith("18 GB (what is left of the 20 GB of set_per_process_memory")
    monkeypatch.delattr(torch.cuda, "get_per_process_memory_fraction")
    assert limit("cuda:0").startswith("74 GB")


def test_mps_and_devices_that_do_not_tell(machine, monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 12 * GB, raising=False)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: GB)
    assert limit("mps") == "11 GB (what is left of the 12 GB of mps)"
    assert limit("meta") == limit()


def test_the_search_meets_the_hosts_limit_and_the_call_the_devices(cuda, machine):
    star = Mirror(np.stack([np.zeros(10**4, np.int64), 1 + np.arange(10**4)]), {})
    request = Request(Footprint(2, held=16))
    with pytest.raises(ValueError, match=r"^this on .* of cuda:1"):
        search(star, 10**4 + 1, 1, 2, None, "cuda:1", request, "this")
    machine.available, machine.time = 4 * GB, 1
    request.check("this", Reach([(10**4, 10**4)], 2, 0), torch.device("cuda:0"), None)
    with pytest.raises(ValueError, match=r"^the search for the pairs of this.*the machine's"):
        search(star, 10**4 + 1, 1, 2, None, "cuda:0", request, "this")


def test_pairs_that_are_stored_need_no_more_room(machine):
    pairs, cpu = [(10**4, 10**4)], torch.device("cpu")
    machine.available = 3 * GB
    with pytest.raises(ValueError, match="the machine's"):
        TABLES.check("this", Reach(pairs, 2, 0, exact=False), cpu, None)
    TABLES.check("this", Reach(pairs, 2, 0), cpu, None)


def test_the_search_is_priced_for_the_back_end_that_runs_it():
    star = torch.stack([torch.zeros(1000).long(), 1 + torch.arange(1000)])
    with set_limits(memory=8e7):
        Prepare(2, max_degree=None)(Data(edge_index=star, num_nodes=1001))
        with set_backend("torch"), pytest.raises(ValueError, match="the search"):
            Prepare(2, max_degree=None)(Data(edge_index=star, num_nodes=1001))


def test_a_layer_that_has_passed_is_not_refused_by_its_own_einsum(machine, monkeypatch):
    conv = KroneckerConv(16, 16, max_degree=None, act="tanh").requires_grad_(False)
    edges = torch.randint(3000, (2, 24_000))
    monkeypatch.setattr(memory, "LARGE", float("inf"))  # NumPy's blocks would go uncounted.
    machine.available = 1.02 * conv.estimate_cost(3000, edges).memory
    with LiveBytes() as allocated:

        def rooms():
            yield "this machine", machine.available - sum(allocated.live.values())

        monkeypatch.setattr(admission, "gauge_of", lambda device: rooms)
        conv(torch.ones(3000, 16), edges.flip(1))


CAPPED = """
import psutil, resource, torch
from torch_geometric.data import Data
from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import PPGN, KroneckerConv, KroneckerGNN
from pyg_univgnn.transforms import Prepare

def star(n):
    return torch.stack([torch.zeros(n).long(), 1 + torch.arange(n)])

def train(model, n, edges):
    model(torch.ones(n, 8), torch.randint(n, (2, edges))).sum().backward()

def attempt(call):
    try:
        call()
        print("ran")
    except ValueError as error:
        print("refused" if "of RLIMIT_{name}" in str(error) else error)

torch.set_num_threads(1)
conv = KroneckerConv(8, 8, max_degree=None)
train(conv, 10, 10)
cap = psutil.Process().memory_info().{field} + 10**9
resource.setrlimit(resource.RLIMIT_{name}, (cap, cap))
attempt(lambda: train(KroneckerGNN(8, 32, 3, hops=2), 40_000, 140_000))
attempt(lambda: train(conv, 40_000, 300_000))
attempt(lambda: train(PPGN(8, 32, 3), 1200, 5000))
attempt(lambda: Prepare(2, max_degree=None)(Data(edge_index=star(9000), num_nodes=9001)))
attempt(lambda: GraphTensor.from_pyg(None, star(9000), hops=2))
for _ in range(3):
    attempt(lambda: train(conv, 40_000, 80_000))
"""


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize(("name", "field"), [("AS", "vms"), ("DATA", "data")])
def test_under_a_real_cap_a_call_runs_or_is_refused(name, field):
    # With these settings, malloc keeps all that a step has freed.
    keeping = {"MALLOC_TRIM_THRESHOLD_": "2000000000", "MALLOC_MMAP_THRESHOLD_": "1000000000"}
    printed = run_python(CAPPED.format(name=name, field=field), **keeping)
    assert printed.splitlines() == ["refused"] * 5 + ["ran"] * 3


@on_linux
@pytest.mark.slow
def test_the_address_space_of_torchs_threads_is_counted_before_the_first_step():
    script = """
import psutil, resource, torch
from pyg_univgnn._batch.memory import gauge_of
torch.set_num_threads(12)
cap = psutil.Process().memory_info().vms + 3 * 10**9
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for _ in range(2):
    print(*(room for source, room in gauge_of("cpu")() if "RLIMIT_AS" in source))
    torch.ones(10**6, 4).softmax(1).sort(1)
"""
    before, after = map(int, run_python(script, OMP_WAIT_POLICY="PASSIVE").split())
    assert before - after < 150e6
