"""A block's router on a framework's own gate. It keeps no weights, so it follows any update."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import torch

from moe_ep import _core
from moe_ep.checkpoint.routers import RouterRule
from moe_ep.core.calls import TOKEN_ALIGNMENT, dense
from moe_ep.core.conversion import WIDTH_MULTIPLE
from moe_ep.core.custom_op import layer_of, register_layer
from moe_ep.core.torch_support import current_stream
from moe_ep.errors import MoEEpConfigError
from moe_ep.modes.base import needs_operator
from moe_ep.tensors import MoEEpTensors, Tensor

ROW_MULTIPLE = 8


@dataclass(frozen=True)
class Rule(RouterRule):
    """All that a router is built for."""

    num_experts: int
    top_k: int
    shared_slots: int = 0
    has_shared_gate: bool = False  # Its row follows the experts'.
    batch_invariant: bool = False

    def is_known(self) -> bool:
        try:
            self.on(None)
        except MoEEpConfigError:
            return False
        return True

    def on(self, gpu: int | None) -> _core.Router:
        return self.router(gpu, self.num_experts, self.top_k)


_TYPES = {field.name: field.type for field in fields(Rule)}  # An operator takes them one by one.


def is_readable(matrix: Any) -> bool:
    """Whether a router can read this weight of a gate where it lies."""
    return bool(
        matrix.dtype == torch.bfloat16
        and matrix.is_contiguous()
        and matrix.shape[0] % ROW_MULTIPLE == matrix.shape[1] % WIDTH_MULTIPLE == 0
    )


class GateRouter:
    """Its first call with a rule allocates, so a graph cannot capture that one."""

    def __init__(self) -> None:
        self._cores: dict[Any, _core.BlockRouter] = {}  # Graphs may still hold earlier ones.
        self._number = register_layer(self)

    def __reduce__(self) -> Any:
        return GateRouter, ()

    def route(
        self,
        rule: Rule,
        x: Tensor,
        matrix: Tensor,
        logit_bias: Tensor | None = None,
        correction_bias: Tensor | None = None,
        is_padding: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The weights and the ids of bf16 [T, H]. One launch for few tokens, and else two."""
        biases = [None if b is None else b.detach().float() for b in (logit_bias, correction_bias)]
        tensors = x.detach(), matrix.detach(), *biases, is_padding
        if not needs_operator(MoEEpTensors(tensors[0], None, None)):
            return self.launch(rule, *tensors)
        values = [getattr(rule, name) for name in _TYPES]
        weights, ids = torch.ops.moe_ep.route_by_gate.default(*tensors, self._number, *values)
        return weights, ids

    def launch(self, rule: Rule, x: Tensor, matrix: Tensor, *more: Any) -> tuple[Tensor, Tensor]:
        """As `route`, unseen by torch."""
        (*biases, is_padding), gpu = more, x.device.index
        x, matrix = dense(x, TOKEN_ALIGNMENT), dense(matrix, TOKEN_ALIGNMENT)
        lent, products, stream = (matrix, *map(dense, biases)), None, current_stream(gpu)
        if (core := self._cores.get(key := (rule, gpu, matrix.shape))) is None:
            sizes = matrix, None, None, matrix if rule.has_shared_gate else None, rule.shared_slots
            core = self._cores[key] = _core.BlockRouter(rule.on(gpu), *sizes, stream, in_place=True)
        if len(x) > core.few_tokens():
            if gpu is None or rule.batch_invariant:  # cuBLAS's order of sums depends on the batch.
                products = x.new_empty(len(x), len(matrix), dtype=torch.float32)
                core.multiply(x, products, stream, lent)
            else:
                products = torch.mm(x, matrix.T, out_dtype=torch.float32)
        weights, ids = _empty_routes(x, rule)
        core.route(x, products, None, None, None, [ids, weights], stream, lent, is_padding)
        return weights, ids


def _empty_routes(x: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    shape = x.shape[0], rule.top_k + rule.shared_slots
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int32)


def _rule_of(arguments: tuple[Any, ...]) -> Rule:
    return Rule(**dict(zip(_TYPES, arguments[6:], strict=True)))


torch.library.define(
    "moe_ep::route_by_gate",
    "(Tensor x, Tensor matrix, Tensor? logit_bias, Tensor? correction_bias, Tensor? is_padding, "
    f"SymInt router, {', '.join(f'{kind} {name}' for name, kind in _TYPES.items())}) "
    "-> (Tensor, Tensor)",
)
torch.library.impl(
    "moe_ep::route_by_gate", "default", lambda *a: layer_of(a[5]).launch(_rule_of(a), *a[:5])
)
torch.library.register_fake("moe_ep::route_by_gate", lambda *a: _empty_routes(a[0], _rule_of(a)))
