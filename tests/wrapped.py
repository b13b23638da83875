"""What the tests of ``WithPairs`` share."""

import torch
from torch.nn import Module, ModuleList
from torch.testing import assert_close

from pyg_univgnn.nn import PairBranch, WithPairs

SPARSE_WARNINGS = "ignore:(Sparse CS. tensor support|Sparse invariant checks|Converting sparse)"


class Stack(Module):
    def __init__(self, *convs):
        super().__init__()
        self.convs = ModuleList(convs)

    def forward(self, x, edge_index):
        for conv in self.convs:
            x = conv(x, edge_index).tanh()
        return x


def trained(module):
    """The module, with each branch as if it had learned. An untrained one adds zero."""
    for part in module.modules():
        if isinstance(part, PairBranch):
            torch.nn.init.normal_(part.lin_out.weight)
    return module


def wrap(conv, **options):
    return trained(WithPairs(conv, **options))


def some_edges(sources=9, targets=9, count=30):
    """Distinct directed edges without loops, sorted by target, as a CSR ``adj_t`` holds them."""
    pairs = torch.cartesian_prod(torch.arange(targets), torch.arange(sources))
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    return pairs[torch.randperm(len(pairs))[:count].sort().values].flip(1).t().contiguous()


def adjacency(edge_index, values=None, size=(9, 9), layout=torch.sparse_csr):
    """The ``adj_t`` of these edges. ``size`` counts the sources and the targets."""
    values = torch.ones(edge_index.size(1)) if values is None else values
    shape = *size[::-1], *values.shape[1:]
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), values, shape, check_invariants=True)
    if layout == torch.sparse_coo:
        return matrix.coalesce()
    return matrix.coalesce().to_sparse(layout=layout)


def assert_differs(first, second):
    assert first.shape == second.shape
    assert (first - second).abs().max() > 1e-2


def correction(module, *args, **kwargs):
    """What the branch adds, which must not be nothing."""
    out, bare = module(*args, **kwargs), module.conv(*args, **kwargs)
    assert_differs(out, bare)
    return out - bare


def same(first, second):
    assert_close(first, second, rtol=2e-5, atol=2e-5)


def beside(module, conv):
    """Another convolution, with the module's own branch."""
    other = WithPairs(conv)
    other.pairs = module.pairs
    return other
