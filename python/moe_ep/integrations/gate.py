"""A block's router on a framework's own gate. It keeps no weights, so it follows any update."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from moe_ep import _core
from moe_ep.core.calls import TOKEN_ALIGNMENT, dense
from moe_ep.core.conversion import WIDTH_MULTIPLE
from moe_ep.core.custom_op import layer_of, register_layer
from moe_ep.core.torch_support import current_stream
from moe_ep.errors import MoEEpConfigError
from moe_ep.modes.base import needs_operator
from moe_ep.tensors import MoEEpTensors, Tensor

ROW_MULTIPLE = 8


class Rule(NamedTuple):
    """The core's `RouterConfig`, and then what else a router is built for."""

    num_experts: int
    top_k: int
    scoring: str = "softmax"
    num_groups: int = 1
    top_groups: int = 1
    group_top_k: int = 2
    renormalize: bool = True
    epsilon: float = 1e-20
    scale: float = 1.0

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
        return _core.Router(gpu, *self[:9])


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
        weights, ids = torch.ops.moe_ep.route_by_gate.default(*tensors, self._number, *rule)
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


torch.library.define(
    "moe_ep::route_by_gate",
    "(Tensor x, Tensor matrix, Tensor? logit_bias, Tensor? correction_bias, Tensor? is_padding, "
    "SymInt router, int num_experts, int top_k, str scoring, int num_groups, int top_groups, "
    "int group_top_k, bool renormalize, float epsilon, float scale, int shared_slots, "
    "bool has_shared_gate, bool batch_invariant) -> (Tensor, Tensor)",
)
torch.library.impl(
    "moe_ep::route_by_gate", "default", lambda *a: layer_of(a[5]).launch(Rule(*a[6:]), *a[:5])
)
torch.library.register_fake("moe_ep::route_by_gate", lambda *a: _empty_routes(a[0], Rule(*a[6:])))
