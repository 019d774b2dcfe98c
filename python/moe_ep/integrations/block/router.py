"""A block's router: the core's, with torch's matmul for many tokens."""

from __future__ import annotations

from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from moe_ep import _core
from moe_ep.checkpoint.block_parts import BlockParts
from moe_ep.checkpoint.routers import BlockRule
from moe_ep.core.calls import TOKEN_ALIGNMENT, dense
from moe_ep.core.custom_op import layer_of, register_layer
from moe_ep.core.torch_support import current_stream
from moe_ep.integrations.graphs import WatchedLayer
from moe_ep.modes.base import needs_operator
from moe_ep.options import AutoMegaMoeConfig
from moe_ep.tensors import MoEEpTensors, Tensor, TensorsWithRouter


class Router:
    """Its tensors are no module's buffers, so that casting a model does not round them.

    Attributes:
        table: Each token's experts, or None. Its last row is for tokens out of range.
    """

    def __init__(
        self, rule: BlockRule, parts: BlockParts, kernel: AutoMegaMoeConfig, shared_slots: int
    ) -> None:
        self.num_experts, self.hidden_size = parts.router.shape
        self.top_k, self.device = kernel.top_k, parts.router.device
        self._columns = self.top_k + shared_slots
        self._shared_apart = parts.shared is not None and not shared_slots
        self._gated = parts.shared_gate is not None
        self.table = parts.table
        if self.table is not None:
            self.table = torch.nn.functional.pad(self.table, (0, 0, 0, 1), value=self.num_experts)

        gpu = self.device.index
        choice = rule.router(gpu, self.num_experts, self.top_k)
        given = parts.router, parts.logit_bias, parts.correction_bias, parts.shared_gate
        weight, offsets, bias, gate = (None if x is None else x.float() for x in given)
        stream = current_stream(gpu)
        self._core = _core.BlockRouter(choice, weight, offsets, bias, gate, shared_slots, stream)
        self._product_columns, self._few = self._core.product_columns(), self._core.few_tokens()
        self._number = register_layer(self)

        # cuBLAS sums in an order that depends on the batch, and is fast only in bf16.
        self._matrix = None
        if gpu is not None and not kernel.batch_invariant:
            rows = torch.cat([x for x in (parts.router, parts.shared_gate) if x is not None])
            if torch.equal(rows.bfloat16().float(), rows.float()):
                padding = 0, 0, 0, self._product_columns - len(rows)
                self._matrix = torch.nn.functional.pad(rows.bfloat16(), padding).T

    def route(self, x: Tensor, *given: Tensor | None) -> list[Tensor]:
        """The layer's ids and weights, and then those for a shared expert's own layer.

        `given` are logits, ids and weights, each of which may be None.
        """
        if not needs_operator(MoEEpTensors(x, None, None)):
            return self.launch(x, *given)
        tensors = (None if each is None else each.detach() for each in (x, *given))
        shape = self._columns, self._shared_apart
        routes: list[Tensor] = torch.ops.moe_ep.route.default(*tensors, self._number, *shape)
        return routes

    def launch(
        self, x: Tensor, logits: Tensor | None, ids: Tensor | None, weights: Tensor | None
    ) -> list[Tensor]:
        """As `route`, unseen by torch."""
        x, products, stream = dense(x, TOKEN_ALIGNMENT), None, current_stream(self.device.index)
        if len(x) > self._few and (self._gated or (logits is None and weights is None)):
            if self._matrix is not None:
                products = torch.mm(x.detach(), self._matrix, out_dtype=torch.float32)
            else:
                products = x.new_empty(len(x), self._product_columns, dtype=torch.float32)
                self._core.multiply(x, products, stream)
        routes = _empty_routes(x, self._columns, self._shared_apart)
        self._core.route(x, products, dense(logits), dense(ids), dense(weights), routes, stream)
        return routes

    def can_lead(self, x: Tensor) -> bool:
        """Whether `lead` takes these tokens. Autograd has to see the layer's own operator."""
        wants_gradient = torch.is_grad_enabled() and x.requires_grad
        return self.table is None and not self._shared_apart and not wants_gradient

    def lead(self, layer: WatchedLayer, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The layer's result for its routes of `x`, and those. The two may share a launch."""
        if not needs_operator(MoEEpTensors(x, None, None)):
            return self.launch_with(layer, x)
        numbers = self._number, layer._number, self._columns
        y, ids, weights = torch.ops.moe_ep.route_and_forward.default(x, *numbers)
        return y, ids, weights

    def launch_with(self, layer: WatchedLayer, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `lead`, unseen by torch."""
        try:
            if len(x) > self._few:
                t = MoEEpTensors(x, *self.launch(x, None, None, None))
            else:
                ids, weights = _empty_routes(x, self._columns, False)
                t = TensorsWithRouter(x, ids, weights, router=self._core)
        except Exception:
            layer.count_refusal()  # Or the peers would take the next call for this one.
            raise
        return layer._forward(t), t.topk_ids, t.topk_weights

    def look_up(self, input_ids: Tensor) -> Tensor:
        """A token that is out of range gets ids that the layer reports."""
        assert self.table is not None
        return self.table[input_ids.clamp(-1, len(self.table) - 1)]


def _empty_routes(x: Tensor, columns: int, shared_apart: bool) -> list[Tensor]:
    return [
        x.new_empty(x.shape[0], width, dtype=dtype)
        for width in ((columns, 1) if shared_apart else (columns,))
        for dtype in (torch.int32, torch.float32)
    ]


def _route(*arguments: Any) -> list[Tensor]:
    *tensors, number, _, _ = arguments
    routes: list[Tensor] = layer_of(number).launch(*tensors)
    return routes


torch.library.define(
    "moe_ep::route",
    "(Tensor x, Tensor? logits, Tensor? ids, Tensor? weights, SymInt router, SymInt columns, "
    "bool shared_apart) -> Tensor[]",
)
torch.library.impl("moe_ep::route", "default", _route)
torch.library.register_fake("moe_ep::route", lambda x, *rest: _empty_routes(x, *rest[-2:]))

torch.library.define(
    "moe_ep::route_and_forward",
    "(Tensor x, SymInt router, SymInt layer, SymInt columns) -> (Tensor, Tensor, Tensor)",
)
torch.library.impl(
    "moe_ep::route_and_forward",
    "default",
    lambda x, router, layer, _: layer_of(router).launch_with(layer_of(layer), x),
)
torch.library.register_fake(
    "moe_ep::route_and_forward",
    lambda x, *rest: (x.new_empty(x.shape), *_empty_routes(x, rest[-1], False)),
)
_register_effectful_op(torch.ops.moe_ep.route_and_forward.default, _EffectType.ORDERED)
