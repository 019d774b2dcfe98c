"""The operators that stand for a layer in torch's compiler and in autograd."""

from __future__ import annotations

import secrets
from typing import Any
from weakref import WeakValueDictionary

from moe_ep.config import require_type
from moe_ep.core.torch_support import HAVE_TORCH, torch
from moe_ep.errors import MoEEpConfigError
from moe_ep.tensors import EXTRAS, MoEEpTensors, Tensor, TensorsWithWeights
from moe_ep.weights import Formula, MoEWeightPack

_WEIGHT_TENSORS = ("w13", "w2", "w13_scale", "w2_scale", "w13_bias", "w2_bias")
_UNUSED_IN_PLACE = (
    *EXTRAS,
    "recv_count",
    "num_tokens_per_expert",
    "w13_global_scale",
    "w2_global_scale",
    "w13_zero_point",
    "w2_zero_point",
)

_layers: WeakValueDictionary[int, Any] = WeakValueDictionary()


def register_layer(layer: Any) -> int:
    """The number by which the operator finds `layer`, for as long as that lives."""
    # Random, since a saved graph holds it and must find no layer in another process. The compiler
    # takes 0 and 1 for constants.
    number = 2 + secrets.randbits(62)
    _layers[number] = layer
    if HAVE_TORCH:
        from torch.fx.experimental.sym_node import DynamicInt

        return DynamicInt(number)  # As an input of the graph, it lets like layers share one.
    return number


def call_operator(number: int, t: MoEEpTensors, hidden_size: int) -> Tensor:
    """What the layer's `_forward(t)` gives, as one node of a graph."""
    if not (t.recv_count is None and t.num_tokens_per_expert is None):
        raise MoEEpConfigError(
            "recv_count or num_tokens_per_expert is given under torch.compile, a tracer or "
            "autograd; leave them out, or call the layer eagerly under torch.no_grad()."
        )
    extras = t.scales, t.fc1_alpha, t.fc2_alpha, t.fc1_norm_const
    return torch.ops.moe_ep.forward.default(
        t.hidden_states, t.topk_ids, t.topk_weights, *extras, number, hidden_size
    )


def with_weights(t: MoEEpTensors, weights: MoEWeightPack) -> MoEEpTensors:
    """The inputs of a call on weights in place."""
    require_type("t", t, MoEEpTensors)
    require_type("weights", weights, MoEWeightPack)
    return TensorsWithWeights(**vars(t), weights=weights)


def wants_gradient(weights: MoEWeightPack) -> bool:
    """Whether autograd must see a call on these weights, so that training them is an error."""
    tensors = (getattr(weights, name, None) for name in _WEIGHT_TENSORS)
    return (
        HAVE_TORCH
        and torch.is_grad_enabled()
        and any(getattr(x, "requires_grad", False) for x in tensors)
    )


def call_operator_with_weights(number: int, t: MoEEpTensors, weights: MoEWeightPack) -> Tensor:
    """Likewise for weights in place, which are inputs of the node."""
    require_type("t", t, MoEEpTensors)
    require_type("weights", weights, MoEWeightPack)
    for name in _UNUSED_IN_PLACE:
        if getattr(t, name, None) is not None or getattr(weights, name, None) is not None:
            raise MoEEpConfigError(
                f"{name} is given, but the weights are read in place; leave it out."
            )
    formula = weights.formula or Formula()
    return torch.ops.moe_ep.forward_with_weights.default(
        t.hidden_states,
        t.topk_ids,
        t.topk_weights,
        *(getattr(weights, name) for name in _WEIGHT_TENSORS),
        weights.format,
        weights.expert_ids,
        weights.w13_order,
        None if weights.formula is None else formula.activation,
        formula.clamp,
        formula.apply_weight_on_input,
        number,
    )


def _forward(*arguments: Any) -> Tensor:
    *tensors, number, _ = arguments
    return layer_of(number)._forward(MoEEpTensors(*tensors))


def _forward_with_weights(x: Tensor, ids: Tensor, route_weights: Tensor, *arguments: Any) -> Tensor:
    *tensors, weight_format, expert_ids, order, activation, clamp, on_input, number = arguments
    weights = MoEWeightPack(
        **dict(zip(_WEIGHT_TENSORS, tensors, strict=True)),
        format=weight_format,
        expert_ids=expert_ids,
        w13_order=order,
        formula=None if activation is None else Formula(activation, clamp, on_input),
    )
    return layer_of(number)._forward(TensorsWithWeights(x, ids, route_weights, weights=weights))


def layer_of(number: int) -> Any:
    """What `register_layer` gave that number."""
    if (layer := _layers.get(number)) is None:
        raise MoEEpConfigError(
            "A compiled graph calls a layer that this process does not have; keep the layer alive, "
            "and run the graph in the process that traced it."
        )
    return layer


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

    def define(name: str, arguments: str, run: Any, describe: Any) -> None:
        batch = "Tensor hidden_states, Tensor topk_ids, Tensor topk_weights"
        torch.library.define(f"moe_ep::{name}", f"({batch}, {arguments}) -> Tensor")
        torch.library.impl(f"moe_ep::{name}", "default", run)
        torch.library.register_fake(f"moe_ep::{name}", describe)
        torch.library.register_autograd(f"moe_ep::{name}", _backward, setup_context=_note_inputs)
        # A call is collective: no rank may drop one whose result is unused, or swap two.
        _register_effectful_op(getattr(torch.ops.moe_ep, name).default, _EffectType.ORDERED)

    define(
        "forward",
        "Tensor? scales, Tensor? fc1_alpha, Tensor? fc2_alpha, Tensor? fc1_norm_const, "
        "SymInt layer, SymInt hidden_size",
        _forward,
        _describe_output,
    )
    define(
        "forward_with_weights",
        "Tensor w13, Tensor w2, Tensor? w13_scale, Tensor? w2_scale, Tensor? w13_bias, "
        "Tensor? w2_bias, str? format, SymInt[]? expert_ids, str? w13_order, str? activation, "
        "float? clamp, bool apply_weight_on_input, SymInt layer",
        _forward_with_weights,
        lambda x, *_: x.new_empty(x.shape),
    )

    torch.library.define("moe_ep::refuse_gradient", "(Tensor gradient) -> Tensor")
    torch.library.impl("moe_ep::refuse_gradient", "default", _refuse_gradient)
    torch.library.register_fake("moe_ep::refuse_gradient", lambda gradient: gradient.new_empty(()))


if HAVE_TORCH:
    _define_operators()
