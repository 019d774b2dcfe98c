"""The operator `moe_ep::forward`, which stands for a layer in torch's compiler and in autograd."""

from __future__ import annotations

import itertools
from typing import Any
from weakref import WeakValueDictionary

from moe_ep.core.torch_support import HAVE_TORCH, torch
from moe_ep.errors import MoEEpConfigError
from moe_ep.tensors import MoEEpTensors, Tensor

_layers: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = itertools.count(2)  # The compiler takes 0 and 1 for constants.


def register_layer(layer: Any) -> int:
    """The number by which the operator finds `layer`, for as long as that lives."""
    number = next(_numbers)
    _layers[number] = layer
    if HAVE_TORCH:
        from torch.fx.experimental.sym_node import DynamicInt

        return DynamicInt(number)  # As an input of the graph, it lets like layers share one.
    return number


def call_operator(number: int, t: MoEEpTensors, hidden_size: int) -> Tensor:
    """What the layer's `_forward(t)` gives, as one node of a graph."""
    if not (t.recv_count is None and t.num_tokens_per_expert is None):
        raise MoEEpConfigError(
            "recv_count or num_tokens_per_expert is given under torch.compile or autograd; "
            "leave them out, or call the layer eagerly under torch.no_grad()."
        )
    extras = t.scales, t.fc1_alpha, t.fc2_alpha, t.fc1_norm_const
    return torch.ops.moe_ep.forward.default(
        t.hidden_states, t.topk_ids, t.topk_weights, *extras, number, hidden_size
    )


def _forward(*arguments: Any) -> Tensor:
    *tensors, number, _ = arguments
    if (layer := _layers.get(number)) is None:
        raise MoEEpConfigError(
            "A compiled graph calls a layer that no longer exists; keep the layer alive, and run "
            "the graph in the process that traced it."
        )
    return layer._forward(MoEEpTensors(*tensors))


def _describe_output(*arguments: Any) -> Tensor:
    x, _, _, scales, *_, hidden_size = arguments
    if scales is None:
        return x.new_empty(x.shape)
    return x.new_empty((x.shape[0], hidden_size), dtype=torch.bfloat16)


def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise NotImplementedError(
        "A gradient was asked of a moe_ep layer, which is for inference only. Detach its output, "
        "or train with another implementation of the experts."
    )


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.inputs = [(x.shape, x.dtype) if torch.is_tensor(x) else None for x in inputs]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    # The compiler traces this along with the forward, so the error must wait in an operator.
    never = torch.ops.moe_ep.refuse_gradient.default(gradient)
    return tuple(
        never.to(like[1]).expand(like[0]) if wanted else None
        for like, wanted in zip(ctx.inputs, ctx.needs_input_grad, strict=True)
    )


def _define_operators() -> None:
    from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

    torch.library.define(
        "moe_ep::forward",
        "(Tensor hidden_states, Tensor topk_ids, Tensor topk_weights, Tensor? scales, "
        "Tensor? fc1_alpha, Tensor? fc2_alpha, Tensor? fc1_norm_const, SymInt layer, "
        "SymInt hidden_size) -> Tensor",
    )
    torch.library.impl("moe_ep::forward", "default", _forward)
    torch.library.register_fake("moe_ep::forward", _describe_output)
    torch.library.register_autograd("moe_ep::forward", _backward, setup_context=_note_inputs)
    # A call is collective: no rank may drop one whose result is unused, or swap two.
    _register_effectful_op(torch.ops.moe_ep.forward.default, _EffectType.ORDERED)

    torch.library.define("moe_ep::refuse_gradient", "(Tensor gradient) -> Tensor")
    torch.library.impl("moe_ep::refuse_gradient", "default", _refuse_gradient)
    torch.library.register_fake("moe_ep::refuse_gradient", lambda gradient: gradient.new_empty(()))


if HAVE_TORCH:
    _define_operators()
