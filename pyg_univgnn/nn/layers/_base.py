"""What the layers on ``GraphTensor`` share: the checks of their input, and the size limit."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from pyg_univgnn import Footprint
from pyg_univgnn._algebra.cost import Census, Cost
from pyg_univgnn._algebra.options import LAZY, check_known
from pyg_univgnn._batch.arguments import check_width, refuse_proxy_input
from pyg_univgnn._batch.collated import confirm_one_graph
from pyg_univgnn._batch.tracing import refuse_jit_trace, uncompiled
from pyg_univgnn._ops.admission import Request, admit, admit_local, name_of
from pyg_univgnn._ops.maxima import EXTREMES
from pyg_univgnn.nn._part import Part
from pyg_univgnn.nn._weights import records_graph
from pyg_univgnn.tensor import GraphTensor


class TensorLayer(Part):
    """A layer that checks its input and its cost, before it allocates anything."""

    in_order: int
    out_order: int
    out_channels: int
    _width_option = "in_channels"
    _takes_local_pairs = False

    def estimate_cost(
        self,
        sizes: int | Sequence[int] | Tensor,
        *,
        grad: bool | None = None,
        input_grad: bool = True,
    ) -> Cost:
        """Return what ``forward`` compares with the limits, for graphs of these sizes.

        Args:
            sizes: The nodes in one graph, or in each graph of a batch.
            grad: Whether a backward pass can follow. By default it can, unless gradients are
                switched off here or all the weights are frozen.
            input_grad: Whether that pass reaches the input, as in any layer but the first.
        """
        check_known(in_channels=cast(int, self.in_channels))
        census = Census.of(sizes, merge=self.in_order > 0)
        request = self._request(records_graph(self) if grad is None else grad, input_grad)
        return request.cost(census)

    @property
    @abstractmethod
    def _like(self) -> Tensor:
        """A weight, whose dtype and device are the layer's."""

    @abstractmethod
    def footprint(self) -> Footprint:
        """Return the formula for what a call needs, without the gradient of its input."""

    def _settle(self, in_channels: int) -> None:
        """Give a lazy layer its width, and draw its weights."""

    def _name(self) -> object:
        """Return what an error of the size limit calls this layer."""
        return self

    def _admit(self, x: GraphTensor) -> GraphTensor:
        """Return ``x`` if it is valid and within the limits, on the graphs to go on with."""
        self._check(x)
        request = self._request(records_graph(self, x.values), x.values.requires_grad)
        # At order 0, graphs of no nodes hold different values, so they cannot share a row.
        graphs = x._graphs if self.in_order else x._graphs.unmerged()
        name = name_of(self)
        if (support := x._local_pairs) is not None:
            return GraphTensor(2, x.values, graphs, admit_local(request, name, graphs, support))
        graphs = confirm_one_graph(graphs, x._support)
        return GraphTensor(self.in_order, x.values, admit(request, name, graphs))

    def _check(self, x: GraphTensor) -> None:
        refuse_jit_trace()
        refuse_proxy_input("x", x)
        if not isinstance(x, GraphTensor):
            raise TypeError(
                f"x is a {type(x).__name__}, expected a GraphTensor; build one with "
                f"GraphTensor.from_pyg, or use UniversalConv, which takes PyG's arguments"
            )
        x._check_rows()
        if not self._takes_local_pairs:
            x._check_dense(type(self).__name__)
        if x.order != self.in_order:
            has_option = "in_order" in vars(self)
            option = f", or build the module with in_order={x.order}" if has_option else ""
            raise ValueError(f"x has order {x.order}, expected {self.in_order}; change x{option}")
        if self.in_channels == LAZY and x.values.size(1):
            uncompiled(self._settle)(x.values.size(1))
        check_width("x", x.values, self._width_option, cast(int, self.in_channels))
        dtype = self._like.dtype
        if x.values.dtype != dtype and not torch.is_autocast_enabled(x.values.device.type):
            raise TypeError(f"x has dtype {x.values.dtype}, expected {dtype}; pass x.to({dtype})")

    def _output_footprint(self) -> Footprint:
        """Return the footprint of the output and of its gradient."""
        copied = self.out_channels if self.out_order < 2 else 0  # Into the caller's order.
        return Footprint(self.out_order, held=copied, saved=2 * self.out_channels)

    def _request(self, grad: bool, input_grad: bool) -> Request:
        footprint = self.footprint()
        if input_grad:  # The gradient of an extreme marks the winners, and spreads to them.
            copies = 3 if getattr(self, "aggr", None) in EXTREMES else 1
            footprint += Footprint(self.in_order, saved=copies * cast(int, self.in_channels))
        return Request(footprint, self._like.dtype.itemsize, grad)
