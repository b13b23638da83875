"""One forward and backward pass of our layers and models, and of their rivals."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy, deepcopy
from functools import partial
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch_geometric.data import Batch, Data

from benchmarks import padded
from benchmarks.basis_tensors import StoredBases
from benchmarks.by_size import in_groups, layer_in_parts
from benchmarks.floors import matrix_products, record_products
from benchmarks.measure import Contender, Contenders
from pyg_univgnn import Basis, GraphTensor, nn
from pyg_univgnn.nn import EquivariantLinear, UniversalLayer

PELICAN_OPERATORS = (
    *("ij->ij", "ij->ji", "ii->ii", "ii->ij", "ii->ji", "ij->jj", "ij->ii", "ij->jk"),
    *("ij->kj", "ij->ik", "ij->ki", "ii->jk", "ii->jj", "ij->kl", "ij->kk"),
)
"""In the order of pelican-lite's weights."""

Forward = Callable[[Module, Batch], Tensor]

HAS_PELICAN = find_spec("pelican") is not None


class Convs(Module):
    """Nothing but the layers and their ReLUs, so that nothing else hides their cost."""

    def __init__(self, convs: Iterable[Module]) -> None:
        super().__init__()
        self.convs = ModuleList(convs)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        for conv in self.convs:
            x = conv(x, edge_index, edge_attr).relu()
        return x


def packed(layer: Module, graphs: Sequence[Tensor]) -> Contender:
    x = GraphTensor.from_list(graphs)
    x.values.requires_grad_()
    sizes = x.sizes

    def comparable(result: list[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            tensors = layer(x).with_values(result[0]), x.with_values(result[1])
        return [_rows(tensor.to_list(), sizes.tolist()) for tensor in tensors] + result[2:]

    return Contender(
        training_step(lambda: layer(x).values, [x.values, *layer.parameters()]), comparable
    )


def stored(layer: EquivariantLinear | UniversalLayer, graphs: Sequence[Tensor]) -> Contender:
    x, mask = GraphTensor.from_list(graphs).to_padded()
    x.requires_grad_()
    sizes = list(map(len, graphs))

    def forward() -> Tensor:
        if isinstance(layer, UniversalLayer):
            return padded.hidden_layer(layer, x, mask)
        return padded.masked(padded.linear(layer, x, mask, layer.bias), mask)

    def comparable(result: list[Tensor]) -> list[Tensor]:
        return [_rows(each, sizes) for each in result[:2]] + result[2:]

    return Contender(training_step(forward, [x, *layer.parameters()]), comparable, "peer")


def paper(layer: EquivariantLinear | UniversalLayer, graphs: Sequence[Tensor]) -> Contender:
    return _grouped(layer, StoredBases(layer), graphs)


def by_size(layer: EquivariantLinear | padded.HiddenLayer, graphs: Sequence[Tensor]) -> Contender:
    return _grouped(layer, partial(layer_in_parts, layer), graphs)


def _grouped(
    layer: Module, function: Callable[[Tensor], Tensor], graphs: Sequence[Tensor]
) -> Contender:
    sizes = list(map(len, graphs))
    x = _rows(graphs, sizes).requires_grad_()

    def forward() -> Tensor:
        parts = zip(x.split([n * n for n in sizes]), sizes, strict=True)
        return in_groups(function, [part.view(n, n, -1) for part, n in parts])

    return Contender(training_step(forward, [x, *layer.parameters()]), list, "peer")


def pelican(layer: EquivariantLinear, graphs: Sequence[Tensor]) -> Contender:
    """Zeroes the weights of the trace in ``layer`` too: pelican-lite divides it by n², not n."""
    from pelican.layers import Aggregator2to2

    peer = Aggregator2to2(layer.in_channels, layer.out_channels)
    names = list(map(str, Basis(2, 2)))
    with torch.no_grad():
        layer.weight[[names.index("ii->jk"), names.index("ii->jj")]] = 0
        weight = layer.weight[list(map(names.index, PELICAN_OPERATORS))].permute(2, 1, 0)
        peer.coeffs_direct.copy_(weight.reshape_as(peer.coeffs_direct))
    batch = torch.repeat_interleave(torch.tensor(list(map(len, graphs))))
    pairs = (batch.unsqueeze(1) == batch).nonzero().T.contiguous()
    x = _rows(graphs, list(map(len, graphs))).requires_grad_()
    step = training_step(lambda: peer(x, pairs, batch), [x, *peer.parameters()])
    return Contender(step, lambda result: result[:2], "peer")


def row_wise(module: Module, sizes: Iterable[int], channels: int) -> Contender:
    """A plain module on as many rows as the graphs have pairs of nodes."""
    x = torch.randn(sum(n**2 for n in sizes), channels, requires_grad=True)
    return Contender(training_step(lambda: module(x), [x, *module.parameters()]), role="floor")


def fresh_batches(
    model: Module,
    batches: Sequence[Batch],
    forward: Callable[[Batch], Tensor] | None = None,
) -> Contender:
    """Return a step over several batches, each of which builds its own tables."""

    def on_nodes(data: Batch) -> Tensor:
        data = as_new(data)
        return model(data.x, data.edge_index, batch=data.batch)

    forward = forward or on_nodes
    weights = [weight for _, weight in sorted(model.named_parameters())]
    steps = [training_step(partial(forward, data), weights) for data in batches]
    return Contender(lambda: [tensor for step in steps for tensor in step()], list)


def as_new(data: Data) -> Data:
    """Return it with copies of its ids, so that nothing learnt of them outlives the step.

    A loader's batches are new tensors too, and a device must send raw ones to the host.
    """
    return copy(data).apply(lambda ids: ids.clone(), "edge_index", "batch", "edge_label_index")


def on_edges(model: Module, data: Batch) -> Tensor:
    data = as_new(data)
    graphs = {} if isinstance(model, Convs) else {"batch": data.batch}
    return model(data.x, data.edge_index, edge_attr=data.edge_attr, **graphs)


def deep_contenders(
    make: Callable[[ModuleType], Module], batches: Sequence[Batch], twin: Forward | None = None
) -> Contenders:
    """The model that ``make`` builds from ``pyg_univgnn.nn``, with its floor and padded twin."""
    model = make(nn)
    floor = products_of(model, batches)

    def outputs_of(result: list[Tensor]) -> list[Tensor]:
        return result[:: len(result) // len(batches)]

    def contender(model: Module, forward: Forward) -> Contender:
        def comparable(result: list[Tensor]) -> list[Tensor]:
            """Rounding can cross a ReLU's corner, so only in float64 do gradients agree closely."""
            exact, few = deepcopy(model).double(), Batch.from_data_list(batches[0][:4])
            for weight in exact.parameters():
                weight.detach().add_(1e-3)  # With zero biases, maxima tie and have no one gradient.
            few = few.apply(lambda each: each.double() if each.is_floating_point() else each)
            return outputs_of(result) + fresh_batches(exact, [few], partial(forward, exact)).step()

        # Loading the kernels would count as memory.
        fresh_batches(model, [_path_like(batches[0])], partial(forward, model)).step()
        timed = fresh_batches(model, batches, partial(forward, model))
        return timed._replace(comparable=comparable, agrees_roughly=True)

    def rebuild(earlier: ModuleType) -> Contender | None:
        try:
            other = make(earlier)
        except (AttributeError, TypeError):  # That version lacks the model or an option.
            return None
        if len({sum(map(torch.numel, each.parameters())) for each in (model, other)}) > 1:
            return None  # It has other defaults, and so computes another function.
        # Weights travel forwards, since only today's version knows the names of both.
        missing, unknown = model.load_state_dict(dict(other.named_parameters()), strict=False)
        assert not unknown and all(name.endswith("_extra_state") for name in missing)
        # The versions may list their weights in different orders, so only the outputs are compared.
        return contender(other, on_edges)._replace(comparable=outputs_of, agrees_roughly=False)

    contenders = {
        "ours": contender(model, on_edges)._replace(rebuild=rebuild),
        "matrix products": floor,
    }
    if twin is not None:
        contenders["padded"] = contender(model, twin)._replace(role="peer")
    return contenders


def products_of(model: Module, batches: Sequence[Batch], trains: bool = True) -> Contender:
    def run() -> None:
        with torch.set_grad_enabled(trains):
            for data in batches:
                on_edges(model, data)

    return matrix_products(record_products(model, run))


def from_scratch(model: Module, batches: Sequence[Batch], trains: bool = True) -> Contender:
    """Every step builds its tables, even on a single batch."""
    forward = partial(on_edges, model)
    if trains:
        return Contender(fresh_batches(model, batches, forward).step)
    return Contender(torch.no_grad()(lambda: list(map(forward, batches))))


def with_floor(model: Module, batches: Sequence[Batch], trains: bool = True) -> Contenders:
    floor = products_of(model, batches, trains)
    return {"ours": from_scratch(model, batches, trains), "matrix products": floor}


def named(name: str, contenders: Contenders) -> Contenders:
    """So that several of ours, each with its floor and peers, can share a case."""
    return {
        name if key == "ours" else f"{key} of {name}": each._replace(of=(name,))
        for key, each in contenders.items()
    }


def _path_like(data: Batch) -> Batch:
    """Three nodes, with the features and the device of that batch."""
    edges = data.edge_index.new_tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    edge_attr = None if data.edge_attr is None else data.edge_attr[[0] * 4]
    return Batch.from_data_list([Data(data.x[[0] * 3], edges, edge_attr)])


def training_step(
    forward: Callable[[], Tensor], leaves: Sequence[Tensor]
) -> Callable[[], list[Tensor]]:
    def step() -> list[Tensor]:
        out = forward()
        # The gradient of half the squared output costs nothing, and suits every layout.
        return [out.detach(), *torch.autograd.grad(out, leaves, out.detach())]

    return step


def _rows(tensors: Iterable[Tensor], sizes: Sequence[int]) -> Tensor:
    """Each graph's entries in row-major order, without any padding."""
    cropped = (t[(slice(n),) * (t.dim() - 1)] for t, n in zip(tensors, sizes, strict=True))
    return torch.cat([tensor.reshape(-1, tensor.size(-1)) for tensor in cropped])
