"""The benchmark compares like with like. Nothing here is timed."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.data import Batch

from benchmarks import (
    by_size,
    command,
    floors,
    lineups,
    local,
    measure,
    padded,
    targets,
    zinc,
)
from benchmarks import contenders as rivals
from benchmarks.basis_tensors import StoredBases, stored_entries
from benchmarks.beside import counterparts
from benchmarks.contenders import deep_contenders, packed, paper, stored
from benchmarks.measure import Contender, Figures, check_agreement, peak_growth
from benchmarks.padded_kronecker import kronecker_gnn
from benchmarks.report import Result, beside_rows, ratio_rows, target_row
from benchmarks.workloads import dense_graphs, sparse_batch, synthetic_molecules
from pyg_univgnn import _kernels as backends
from pyg_univgnn import set_backend
from pyg_univgnn._batch.tables import known_mirror
from pyg_univgnn._kernels.numba import cliques
from pyg_univgnn._ops import support
from pyg_univgnn.nn import EquivariantLinear, KroneckerLayer, UniversalLayer
from pyg_univgnn.transforms import Prepare

SIZES = [5, 1, 3]


def molecules():
    graphs = partial(synthetic_molecules, [9, 1, 14, 2, 7, 7])
    return zinc.batches_of(graphs, 3, 2)


@pytest.mark.parametrize("out_order", [0, 1, 2])
def test_the_padded_layer_and_the_papers_agree(out_order):
    contenders = lineups.hidden(SIZES, out_order)
    assert contenders["padded"].comparable and contenders["paper"].comparable
    check_agreement(contenders)


@pytest.mark.parametrize("out_order", [0, 1, 2])
@pytest.mark.parametrize("order", [None, 1, 2, 3])
def test_stored_basis_tensors_compute_our_function(order, out_order):
    if order is None:
        layer = EquivariantLinear(2, 3, out_order=out_order).double()
    else:
        layer = UniversalLayer(2, 4, 3, order=order, out_order=out_order).double()
    for weight in layer.parameters():
        torch.nn.init.normal_(weight)
    graphs = [each.double() for each in dense_graphs([3, 1, 4, 3], 2)]
    ours, theirs = packed(layer, graphs), paper(layer, graphs)
    torch.testing.assert_close(theirs.step(), ours.comparable(ours.step()))


@pytest.mark.parametrize(
    "make",
    [
        partial(EquivariantLinear, 2, 3),
        partial(UniversalLayer, 2, 5, 3, order=3, out_order=1),
        partial(UniversalLayer, 2, 3, 3, order=4),
        partial(KroneckerLayer, 2, 3, 3, orders=(2, 1), out_order=2),
    ],
)
def test_stored_tensors_in_parts_compute_our_function(make, monkeypatch):
    monkeypatch.setattr(by_size, "PART_ENTRIES", 2 * 4**3)
    layer, graphs = make().double(), [each.double() for each in dense_graphs([3, 1, 4, 3], 2)]
    for weight in layer.parameters():
        torch.nn.init.normal_(weight)
    ours, theirs = packed(layer, graphs), rivals.by_size(layer, graphs)
    torch.testing.assert_close(theirs.step(), ours.comparable(ours.step()))


@pytest.mark.parametrize(("name", "twin"), [("PPGN", padded.ppgn), ("IGN", padded.ign)])
def test_a_padded_twin_agrees_unless_its_outputs_or_gradients_are_wrong(name, twin):
    def check(forward):
        def make(nn):
            return getattr(nn, name)(3, 8, 2, 2, level="graph")

        batches = [sparse_batch(sizes, 3) for sizes in (SIZES, [2, 6])]
        check_agreement(deep_contenders(make, batches, forward))

    def wrong_gradients(model, data):
        return 2 * twin(model, data) - twin(model, data).detach()

    def wrong_in_the_last_batch(model, data):
        return twin(model, data) + (data.num_graphs == 2)

    check(twin)
    for forward in wrong_gradients, wrong_in_the_last_batch:
        with pytest.raises(AssertionError, match="padded computes something else"):
            check(forward)


@pytest.mark.parametrize(
    "build",
    [
        partial(lineups.single, 4, 4, 2),
        partial(lineups.kronecker, 4, 2),
        partial(lineups.triples, 3, 2),
        partial(lineups.triples_inference, 4),
        partial(lineups.deep_models, [[3, 4]]),
        partial(local.tenfold, 9),
        partial(local.beside_dense, partial(local.mesh, 9), 1),
    ],
    ids=lambda build: build.func.__name__,
)
def test_each_of_ours_has_a_floor_and_a_peer(build):
    contenders = build()
    ours = {name for name, each in contenders.items() if each.role == "ours"}
    for role in "floor", "peer":
        assert {
            name for each in contenders.values() if each.role == role for name in each.of
        } == ours


def test_the_papers_method_runs_only_where_its_tensors_fit():
    bases = StoredBases(layer := UniversalLayer(1, 2, 1, order=3, out_order=1))
    by_size.in_groups(bases, dense_graphs([3, 2, 3], 1))
    held = sum(each.numel() for (in_order, *_), each in bases.bases.items() if in_order)
    assert stored_entries(layer, [3, 2, 3]) == held
    assert "paper" not in lineups.hidden([30])


@pytest.mark.parametrize("options", [{}, {"order": 4}, {"hops": 3}], ids=str)
def test_the_padded_model_computes_our_function(options):
    def make(nn):
        model = nn.KroneckerGNN(28, 8, 2, 2, edge_dim=3, level="graph", **options)
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        return model.double()

    batches = [each.apply(torch.Tensor.double, "x", "edge_attr") for each in molecules()]
    contenders = deep_contenders(make, batches, kronecker_gnn)
    torch.testing.assert_close(contenders["padded"].step(), contenders["ours"].step())


def flops(step):
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def test_the_floor_does_the_products_of_a_training_step_and_leaves_no_hook():
    model = torch.nn.Sequential(torch.nn.Linear(3, 9), torch.nn.ReLU(), torch.nn.Linear(9, 2))
    x = torch.randn(2, 2, 3)
    products = floors.record_products(model, lambda: model(x))
    assert flops(floors.matrix_products(products).step) == flops(lambda: model(x).sum().backward())
    assert products == [(4, 3, 9, False, True), (4, 9, 2, True, True)]
    with pytest.raises(RuntimeError, match="no hook saw 2"):
        floors.record_products(model, lambda: model[0](x))
    assert not any(each._forward_hooks for each in model.modules())


def test_the_floor_of_inference_goes_forward_alone_and_long_products_go_in_parts(monkeypatch):
    monkeypatch.setattr(floors, "MOST_ROWS", 3)
    model, x = torch.nn.Linear(2, 9), torch.randn(7, 2)
    step = floors.matrix_products(
        floors.record_products(model, torch.no_grad()(lambda: model(x)))
    ).step
    assert flops(step) == flops(lambda: model(x)) and list(map(len, step())) == [3, 3, 1]


def test_the_floor_of_a_dense_model_counts_every_linear_on_every_batch():
    width, layers, batches = 8, 2, molecules()
    nodes, edges = sum(b.num_nodes for b in batches), sum(b.num_edges for b in batches)
    pairs = sum(int(b.ptr.diff().square().sum()) for b in batches)
    embedding = nodes * (29 + 2 * 28) * width + edges * 4 * 2 * width + pairs * (8 + 9) * width
    blocks = layers * (5 * pairs + 4 * nodes) * width**2
    head = (nodes + 3 * 6) * 4 * width**2 + 6 * 2 * width
    floor = zinc.kronecker(molecules, width, layers)["matrix products"]
    assert flops(floor.step) == 2 * (2 * embedding + 3 * (blocks + head))


@pytest.mark.parametrize("entries", [5, 2**20, 2**21 + 7])
def test_a_sigmoid_pass_covers_every_entry(entries):
    assert sum(map(len, floors.sigmoid_pass(entries).step())) == entries


@pytest.mark.parametrize("build", [zinc.convs, partial(zinc.kronecker, width=8, hops=3)])
def test_each_batch_of_each_step_finds_its_pairs_again(build, monkeypatch):
    step, found, search = build(molecules)["ours"].step, [], support._build
    monkeypatch.setattr(support, "_build", lambda *args: found.append(args) or search(*args))
    step()
    step()
    assert len(found) == 4


@pytest.mark.parametrize("collate", [Batch.from_data_list, Prepare(2)], ids=["raw", "prepared"])
def test_a_step_gets_new_ids_that_are_prepared_only_if_the_batch_is(collate):
    (data,) = zinc.batches_of(partial(synthetic_molecules, [9, 4]), 2, 1, collate)
    edges, new = data.edge_index, rivals.as_new(data)
    assert data.edge_index is edges and new.x is data.x
    for name in "edge_index", "batch":
        assert new[name].equal(data[name]) and new[name].data_ptr() != data[name].data_ptr()
        assert (known_mirror(new[name]) is not None) == isinstance(collate, Prepare)


def test_we_get_the_weights_of_another_version_if_it_has_the_model():
    contenders = zinc.kronecker(molecules, 8, 1)
    (name, then), *others = counterparts("pyg_univgnn", {}, "", contenders).items()
    assert name.startswith("ours, version ") and then.role == "earlier" and not others
    torch.testing.assert_close(then.step(), contenders["ours"].step())
    check_agreement({"ours": contenders["ours"], name: then})
    assert contenders["ours"].rebuild(SimpleNamespace()) is None


def test_another_version_prepares_its_own_batches():
    contenders, step = zinc.prepared(partial(synthetic_molecules, [3] * 128), None), lambda: []
    cases = {"prepared": targets.Case("work", lambda: {"ours": Contender(step)})}
    (then,) = counterparts("pyg_univgnn", cases, "prepared", contenders).values()
    assert then.step is step


@pytest.mark.parametrize(
    ("without", "kept"), [(["padded"], {"ours", "floor", "GIN"}), (["peers"], {"ours", "floor"})]
)
def test_one_peer_or_all_can_be_skipped(without, kept, monkeypatch):
    monkeypatch.setattr(measure, "take_turn", lambda *_: 1)
    monkeypatch.setattr(measure, "peak_growth", lambda *_: 0)
    roles = {"ours": "ours", "floor": "floor", "padded": "peer", "GIN": "peer"}
    contenders = {name: Contender(list, role=role) for name, role in roles.items()}
    cases, args = (
        {"": targets.Case("work", contenders.copy)},
        SimpleNamespace(device="cpu", rounds=1),
    )
    (result,) = command.run(cases, args, without=without)
    assert set(result.figures) == kept


def test_titles_say_which_molecules_are_used(tmp_path):
    assert "synthetic molecules" in zinc.zinc_cases(tmp_path)["zinc-dense-32"].title
    assert not list(tmp_path.iterdir())
    (tmp_path / "ZINC/raw").mkdir(parents=True)
    (tmp_path / "ZINC/raw/train.pickle").touch()
    assert "ZINC" in zinc.zinc_cases(tmp_path)["zinc-dense-32"].title


def test_ratios_are_to_the_sum_of_the_floors_and_to_the_fastest_peer():
    times = {"ours": 12, "a": 1, "b": 2, "slow": 48, "fast": 24, "other's": 1, "then": 8}
    figures = {name: Figures([t, 2 * t], 100 * t) for name, t in times.items()}
    roles = dict.fromkeys("ab", ("floor", ["ours"])) | {"then": ("earlier", ["ours"])}
    roles |= dict.fromkeys(["slow", "fast"], ("peer", ["ours"])) | {"other's": ("peer", ["x"])}
    result = Result(targets.Case("work", dict), figures, roles)
    assert list(ratio_rows(result)) == [
        "| work | ours | a + b | 4.00 (4.00 to 4.00) | fast | 0.50 (0.50 to 0.50) | 0.50 |"
    ]
    assert list(beside_rows(result)) == ["| work | ours | 18,000 | 12,000 | 1.50 (1.50 to 1.50) |"]


def test_a_target_whose_peer_was_skipped_is_not_measured():
    result = Result(targets.Case("work", dict), {"ours": Figures([4], 0)})
    row = target_row(result, targets.faster(3, "padded"))
    assert row.endswith("'padded' did not run | at least 3 | not measured |")


def test_turns_alternate_and_wait_for_the_device(monkeypatch):
    events = []
    monkeypatch.setattr(measure, "TURN_SECONDS", 1e-12)
    monkeypatch.setattr(measure, "peak_growth", lambda *_: 0)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: events.append("."))
    measure.measure({name: Contender(partial(events.append, name)) for name in "ab"}, 2, "cuda")
    assert "".join(events) == ".a..b..b..a."


def test_only_a_slow_peer_sits_out_later_rounds(monkeypatch):
    times = iter(range(6, 99))
    monkeypatch.setattr(measure, "take_turn", lambda *_: next(times))
    monkeypatch.setattr(measure, "peak_growth", lambda *_: 0)
    found = measure.measure(
        {role: Contender(list, role=role) for role in ("ours", "peer")}, 4, "cpu"
    )
    assert found["ours"].seconds == [6, 9, 10, 11] and found["peer"].seconds == [7, 8]


def test_a_peer_counts_in_the_rounds_that_it_ran():
    figures = {"ours": Figures([1, 2, 50], 0), "rival": Figures([10, 10], 0)}
    result = Result(targets.Case("work", dict), figures)
    assert result.ratios("ours", ["rival"]) == [0.1, 0.2]
    assert target_row(result, targets.faster(7, "rival")).endswith(
        "7.50 (5.00 to 10.0) | at least 7 | met |"
    )


@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_a_wrong_compiled_gradient_is_rejected(factor, monkeypatch):
    contenders, right = zinc.kronecker(molecules, 16, 1, order=4), cliques.gradients
    check_agreement(contenders)
    monkeypatch.setattr(
        cliques, "gradients", lambda *a: (g := right(*a)) and [factor * x for x in g]
    )
    with pytest.raises(AssertionError, match="of a gradient"):
        check_agreement(contenders)


@pytest.mark.parametrize("has_cuda", [False, True])
def test_cuda_is_the_default_where_it_is(has_cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    assert command.options("", "", {}).parse_args([]).device == ("cuda" if has_cuda else "cpu")


def test_flags_choose_the_cases_and_the_back_end(tmp_path, capsys):
    known = zinc.zinc_cases(tmp_path)
    parser = command.options("", "", known)
    with set_backend("auto"):
        args = parser.parse_args(["zinc-dense", "--backend", "torch"])
        assert set(command.choose(parser, args, known)) == {"zinc-dense-32", "zinc-dense-128"}
        assert backends._selected == "torch"
        with pytest.raises(SystemExit):
            command.choose(parser, parser.parse_args(["--backend", "fast"]), known)
    assert "'fast'" in capsys.readouterr().err


def test_a_rival_with_one_other_weight_is_rejected():
    layer, other, graphs = EquivariantLinear(2, 2), EquivariantLinear(2, 2), dense_graphs(SIZES, 2)
    other.load_state_dict(layer.state_dict())
    check_agreement({"ours": packed(layer, graphs), "rival": stored(other, graphs)})
    other.weight.data[0, 0, 0] += 0.1
    with pytest.raises(AssertionError, match="rival computes something else"):
        check_agreement({"ours": packed(layer, graphs), "rival": stored(other, graphs)})


def test_a_wrong_weight_gradient_is_rejected():
    contenders = lineups.hidden(SIZES)
    step = contenders["ours"].step
    contenders["ours"] = contenders["ours"]._replace(step=lambda: [*step()[:-1], 0 * step()[-1]])
    with pytest.raises(AssertionError, match="by size computes something else"):
        check_agreement(contenders)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_counts_what_a_step_has_freed():
    assert peak_growth(lambda: torch.ones(25_000_000).sum(), "cpu") > 90e6


@pytest.mark.parametrize(
    ("target", "ending"),
    [
        (targets.at_most(4, "rival"), "| 3.00 (2.00 to 5.00) | at most 4 | met |"),
        (targets.at_most(2, "rival"), "| 3.00 (2.00 to 5.00) | at most 2 | **missed** |"),
        (targets.faster(5, "rival"), "| 0.33 (0.20 to 0.50) | at least 5 | **missed** |"),
        (targets.under(600), "| 700 | at most 600 | **missed** |"),
    ],
)
def test_targets_are_judged_on_the_median_of_each_rounds_ratio(target, ending):
    figures = {"ours": Figures([2, 30, 5], 700_000_000), "rival": Figures([1, 10, 1], 0)}
    assert target_row(Result(targets.Case("work", dict), figures), target).endswith(ending)


def test_each_step_on_one_mesh_finds_its_pairs_again(monkeypatch):
    step, hops, search = local.beside_gine(partial(local.mesh, 25))["ours"].step, [], support._build
    monkeypatch.setattr(support, "_build", lambda *args: hops.append(args[2]) or search(*args))
    step()
    step()
    assert hops.count(2) == 2


def test_each_step_around_a_hub_finds_its_pairs_again(monkeypatch):
    pytest.importorskip("scipy")
    from benchmarks import links

    step, hops, search = links.around_hub(20, "edges")[1], [], support._build
    monkeypatch.setattr(support, "_build", lambda *args: hops.append(args[2]) or search(*args))
    assert all(each.isfinite().all() for each in step() + step())
    assert hops.count(2) == 2


def test_peptides_are_read_as_editors_save_them(tmp_path):
    pytest.importorskip("rdkit")
    (file := tmp_path / "two.smi").write_bytes(b"\xef\xbb\xbfCCO\r\n\r\n c1ccccc1 \r\n")
    assert [graph.num_edges for graph in local.read_smiles(file)] == [4, 12]
    file.write_text("CCO\nsmiles\n")
    with pytest.raises(SystemExit, match="'smiles'"):
        local.read_smiles(file)
