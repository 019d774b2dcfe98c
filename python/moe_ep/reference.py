"""The layer's arithmetic in float64 PyTorch, and the accuracy that a layer is held to."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch.nn.functional import gelu, silu

from moe_ep.errors import MoEEpConfigError

if TYPE_CHECKING:
    from moe_ep.weights import MoEWeightPack

__all__ = ["ACTIVATIONS", "ERROR_BOUNDS", "Accuracy", "compare", "reference_forward"]

ERROR_BOUNDS = {"bf16": 1e-2, "fp8": 7e-2}
"""Relative L2 error by activation format. Any one token may have twice as much."""

E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)

_BLOCK = 128
_GROUPS = (16, 32, 128)
_OAI_CLAMP = 7.0

# Of gate and up. Where there is no gate, both are the up values.
ACTIVATIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "swiglu": lambda g, u: silu(g) * u,
    "swiglu_oai": lambda g, u: g * (1.702 * g).sigmoid() * (u + 1),
    "relu2": lambda _, u: u.relu().square(),
    "situ": lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(),
    "geglu": lambda g, u: gelu(g, approximate="tanh") * u,
}


def _decode(codes: torch.Tensor) -> torch.Tensor:
    """A new float64 matrix. int32 holds eight INT4 codes, and any other integer two of E2M1."""
    if codes.is_floating_point() and codes.dtype != torch.float4_e2m1fn_x2:
        return codes.to(torch.float64, copy=True)
    if codes.dtype == torch.int32:
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=codes.device)
        return (codes[..., None] >> shifts).bitwise_and_(15).sub_(8).flatten(1).double()
    pairs = codes.view(torch.uint8)
    nibbles = torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(1)
    return torch.tensor(E2M1_VALUES, dtype=torch.float64).to(codes.device).take(nibbles.long())


def _apply_scale(values: torch.Tensor, scale: torch.Tensor, parts: int) -> None:
    """The scale's shape tells what it covers. The rows are `parts` stacked matrices."""
    if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scale = (scale.view(torch.uint8).double() - 127).exp2()
    scale = scale.double()
    rows, columns = values.shape
    if scale.dim() < 2:
        values.unflatten(0, (scale.numel(), -1)).mul_(scale.reshape(-1, 1, 1))
        return
    if len(scale) == rows:
        group = next(size for size in _GROUPS if math.ceil(columns / size) == scale.shape[1])
    else:
        # Where both ways of blocking give as many rows of scales, a pack's parts are blocked apart.
        if len(scale) != parts * math.ceil(rows / parts / _BLOCK):
            parts = 1
        row, part_rows = torch.arange(rows, device=values.device), rows // parts
        scale = scale[row // part_rows * (len(scale) // parts) + row % part_rows // _BLOCK]
        group = _BLOCK
    whole = columns // group
    values[:, : whole * group].unflatten(1, (whole, group)).mul_(scale[:, :whole, None])
    values[:, whole * group :].mul_(scale[:, -1:])


def _project(
    x: torch.Tensor, weights: MoEWeightPack, name: str, expert: int, parts: int
) -> torch.Tensor:
    matrix = _decode(getattr(weights, name)[expert])
    for suffix in ("_scale", "_global_scale"):
        if (scale := getattr(weights, name + suffix)) is not None:
            _apply_scale(matrix, scale[expert], parts)
    bias = getattr(weights, name + "_bias")
    return x @ matrix.T if bias is None else torch.addmm(bias[expert].double(), x, matrix.T)


def reference_forward(
    weights: MoEWeightPack,
    hidden_states: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    first_expert: int = 0,
    activation: str = "swiglu",
    clamp: float | None = None,
    apply_weight_on_input: bool = False,
) -> torch.Tensor:
    """What the experts of `weights` add to each token, as float64 `[T, H]` on the tokens' device.

    The pack holds the experts from `first_expert` on, in any format, with gate rows before up rows.
    Slots with any other id add nothing, so the results of all ranks' packs sum to the layer's
    output. One matrix is dequantised at a time, by code that the layer does not share. The last
    three arguments are those of `AutoMegaMoeConfig`.
    """
    if activation not in ACTIVATIONS:
        raise MoEEpConfigError(f"activation is {activation!r}; pass one of {[*ACTIVATIONS]}.")
    if activation == "swiglu_oai" and clamp is None:
        clamp = _OAI_CLAMP
    parts = 1 if activation == "relu2" else 2
    x = hidden_states.double()
    y = torch.zeros_like(x)
    local_ids = topk_ids.long() - first_expert
    for expert in local_ids.unique().tolist():
        if not 0 <= expert < weights.w13.shape[0]:
            continue
        tokens, slots = (local_ids == expert).nonzero(as_tuple=True)
        route_weights = topk_weights[tokens, slots].double()[:, None]
        rows = x[tokens] * route_weights if apply_weight_on_input else x[tokens]
        halves = _project(rows, weights, "w13", expert, parts).chunk(parts, dim=1)
        gate, up = halves[0], halves[-1]
        if clamp is not None:
            gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
        rows = _project(ACTIVATIONS[activation](gate, up), weights, "w2", expert, 1)
        y.index_add_(0, tokens, rows if apply_weight_on_input else rows * route_weights)
    return y


@dataclass(frozen=True)
class Accuracy:
    """Relative L2 errors: of a whole output and of its worst token. NaN fails every bound."""

    overall: float
    worst_token: float

    def meets(self, bound: float) -> bool:
        """Whether the output is within `bound`, and every token within twice that."""
        return self.overall <= bound and self.worst_token <= 2 * bound


def compare(output: torch.Tensor, expected: torch.Tensor) -> Accuracy:
    """The error of `output`. A token that should be zero must be exactly zero."""
    if expected.numel() == 0:
        return Accuracy(0.0, 0.0)
    error = (output.double() - expected).norm(dim=1)
    size = expected.norm(dim=1)
    tiny = torch.finfo(torch.float64).tiny
    return Accuracy(
        float(error.norm() / size.norm().clamp_min(tiny)),
        float((error / size.clamp_min(tiny)).max()),
    )
