"""The layer in plain torch. Shares no code with the package."""

from functools import partial

import torch
from torch.nn.functional import gelu, relu, silu

from format_oracle import (
    BLOCK,
    divide,
    expert_matrix,
    group_amax,
    split_halves,
    spread_groups,
    to_fp8,
)

ACTIVATIONS = {
    "swiglu": lambda g, u: silu(g) * u,
    "swiglu_oai": lambda g, u: (u + 1) * g * torch.sigmoid(1.702 * g),
    "relu2": lambda g, u: relu(u) ** 2,
    "situ": lambda g, u: 4 * torch.tanh(g / 4) * torch.sigmoid(g) * 25 * torch.tanh(u / 25),
    "geglu": lambda g, u: gelu(g, approximate="tanh") * u,
}


def round_to_bf16(values):
    return values.float().bfloat16().double()


def round_to_fp8(values, channels=BLOCK):
    """To bf16, then to e4m3 with a scale for each token and so many channels."""
    values = round_to_bf16(values).float()
    amax = group_amax(values, channels)
    scale = spread_groups(torch.where(amax > 0, divide(amax, 448), 1.0), channels, values.shape[1])
    return to_fp8(values / scale).float().double() * scale


def routes_by_expert(ids, experts):
    """Each expert that has routes, with their tokens and slots. Waits for a GPU only once."""
    ordered, routes = ids.flatten().long().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(experts + 1, device=ids.device)).tolist()
    for expert in range(experts):
        if len(own := routes[starts[expert] : starts[expert + 1]]):
            yield expert, own // ids.shape[1], own % ids.shape[1]


def references(
    pack,
    x,
    ids,
    weights,
    activation_format,
    *,
    activation="swiglu",
    clamp=None,
    w13_order="gate_up",
    apply_weight_on_input=False,
    span=BLOCK,
    **_,
):
    """The layer in float64, and again with the roundings of kernels on that activation format.

    In FP8, `span` channels of a token share a scale.
    """
    if activation == "swiglu_oai" and clamp is None:
        clamp = 7.0
    order = None if activation == "relu2" else w13_order
    roundings = [(torch.Tensor.double,) * 3, (round_to_bf16,) * 3]
    if activation_format == "fp8":
        roundings[1] = (partial(round_to_fp8, channels=span), round_to_fp8, round_to_bf16)
    ys = torch.zeros(2, *x.shape, dtype=torch.float64, device=x.device)
    for expert, tokens, slots in routes_by_expert(ids, len(pack.w13)):
        w13, w2 = expert_matrix(pack, "w13", expert, order), expert_matrix(pack, "w2", expert)
        b13, b2 = (0 if b is None else b[expert].double() for b in (pack.w13_bias, pack.w2_bias))
        weight = weights[tokens, slots, None].double()
        before, after = (weight, 1) if apply_weight_on_input else (1, weight)
        for y, (round_input, round_middle, round_output) in zip(ys, roundings, strict=True):
            gate = up = (before * round_input(x[tokens])) @ w13.T + b13
            if order is not None:
                gate, up = split_halves(up, order, 1)[:: -1 if order == "up_gate" else 1]
            if clamp is not None:
                gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
            out = round_output(round_middle(ACTIVATIONS[activation](gate, up)) @ w2.T + b2)
            y.index_add_(0, tokens, out * after)
    return ys[0], round_to_bf16(ys[1])
