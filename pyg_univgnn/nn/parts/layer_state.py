"""What a deep model shows of one layer."""

from typing import NamedTuple

from torch import Tensor

from pyg_univgnn.tensor import GraphTensor


class LayerState(NamedTuple):
    """What :class:`KroneckerGNN` holds after one layer.

    Attributes:
        nodes: ``[N, 2 * hidden_channels + node_channels]``: each node's diagonal entry, the pooled
            entries of its row, and its channels of the wide path.
        pairs: ``[n, n, hidden_channels]`` for each graph.

    >>> from pyg_univgnn.nn import KroneckerGNN
    >>> model = KroneckerGNN(0, 16, 2)
    >>> _, states = model(None, torch.tensor([[0, 1], [1, 2]]), return_states=True)
    >>> states[-1].nodes.shape, states[-1].pairs
    (torch.Size([3, 32]), GraphTensor(order=2, graphs=1, nodes=3, channels=16))
    """

    nodes: Tensor
    pairs: GraphTensor
