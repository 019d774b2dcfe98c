"""The layer's arithmetic in float64 PyTorch, and the accuracy that a layer is held to."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import gelu, silu

from moe_ep.core.validation.weights import agreed, clamp_of
from moe_ep.errors import MoEEpConfigError
from moe_ep.weights import Formula, MoEWeightPack

__all__ = ["ACTIVATIONS", "ERROR_BOUNDS", "Accuracy", "compare", "reference_forward"]

ERROR_BOUNDS = {"bf16": 1e-2, "fp8": 7e-2}
"""Relative L2 error by activation format. Any one token may have twice as much."""

E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)

_BLOCK = 128
_GROUPS = (16, 32, 64, 128)

# Of gate and up. Where there is no gate, both are the up values.
ACTIVATIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "swiglu": lambda g, u: silu(g) * u,
    "swiglu_oai": lambda g, u: g * (1.702 * g).sigmoid() * (u + 1),
    "relu2": lambda _, u: u.relu().square(),
    "situ": lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(),
    "geglu": lambda g, u: gelu(g, approximate="tanh") * u,
}


def _decode(codes: torch.Tensor, columns: int) -> torch.Tensor:
    """A new float64 matrix. Where codes share an element, int32 holds INT4 and any other E2M1."""
    if codes.shape[1] == columns:
        return codes.to(torch.float64, copy=True)
    if codes.dtype == torch.int32:
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=codes.device)
        return (codes[..., None] >> shifts).bitwise_and_(15).sub_(8).flatten(1).double()
    pairs = codes.view(torch.uint8)
    nibbles = torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(1)
    return torch.tensor(E2M1_VALUES, dtype=torch.float64).to(codes.device).take(nibbles.long())


def _group_of(columns: int, groups: int) -> int:
    return next(size for size in (*_GROUPS, columns) if math.ceil(columns / size) == groups)


def _apply_scale(values: torch.Tensor, scale: torch.Tensor, parts: int, interleaved: bool) -> None:
    """The scale's shape tells what it covers. The rows are those of `parts` matrices."""
    if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scale = (scale.view(torch.uint8).double() - 127).exp2()
    scale = scale.double()
    rows, columns = values.shape
    if scale.dim() < 2 and interleaved:
        values.unflatten(0, (-1, scale.numel())).mul_(scale.reshape(1, -1, 1))
        return
    if scale.dim() < 2:
        values.unflatten(0, (scale.numel(), -1)).mul_(scale.reshape(-1, 1, 1))
        return
    if len(scale) == rows:
        group = _group_of(columns, scale.shape[1])
    else:
        # Where both ways of blocking give as many rows of scales, a pack's parts are blocked apart.
        if interleaved or len(scale) != parts * math.ceil(rows / parts / _BLOCK):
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
    columns = x.shape[1]
    matrix = _decode(getattr(weights, name)[expert], columns)
    if (zeros := getattr(weights, name + "_zero_point")) is not None:
        spread = zeros[expert].repeat_interleave(_group_of(columns, zeros.shape[2]), dim=1)
        matrix.add_(8).sub_(spread[:, :columns])
    for suffix in ("_scale", "_global_scale"):
        if (scale := getattr(weights, name + suffix)) is not None:
            _apply_scale(
                matrix, scale[expert], parts, parts == 2 and weights.w13_order == "interleaved"
            )
    bias = getattr(weights, name + "_bias")
    return x @ matrix.T if bias is None else torch.addmm(bias[expert].double(), x, matrix.T)


def _gate_and_up(rows: torch.Tensor, order: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    if order == "interleaved":
        return rows[:, ::2], rows[:, 1::2]
    first, second = rows.chunk(2, dim=1)
    return (second, first) if order == "up_gate" else (first, second)


def _formula(
    weights: MoEWeightPack, activation: str | None, clamp: float | None, on_input: bool | None
) -> Formula:
    if (formula := weights.formula) is None:
        return Formula("swiglu" if activation is None else activation, clamp, bool(on_input))
    agreed("activation", activation, formula.activation)
    agreed("clamp", clamp, clamp_of(formula))
    agreed("apply_weight_on_input", on_input, formula.apply_weight_on_input)
    return formula


def _expert_ids(weights: MoEWeightPack, first: int | None) -> Sequence[int]:
    ids, count = weights.expert_ids, len(weights.w13)
    if ids is None:
        return range(first or 0, (first or 0) + count)
    if len(ids) != count:
        raise MoEEpConfigError(
            f"expert_ids is {list(ids)}, but there are {count} experts; pass an id for each."
        )
    if first is not None and ids != tuple(range(first, first + count)):
        raise MoEEpConfigError(
            f"first_expert is {first}, but expert_ids is {list(ids)}; leave it out."
        )
    return ids


def reference_forward(
    weights: MoEWeightPack,
    hidden_states: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    first_expert: int | None = None,
    activation: str | None = None,
    clamp: float | None = None,
    apply_weight_on_input: bool | None = None,
) -> torch.Tensor:
    """What the experts of `weights` add to each token, as float64 `[T, H]` on the tokens' device.

    The pack is in any format. Unless it says otherwise, it holds the experts from `first_expert`
    or 0 on, with gate rows before up rows. Routes with any other id add nothing, so the results of
    all ranks' packs sum to the layer's output. One matrix is dequantised at a time, by code that
    the layer does not share. The last three arguments are those of `AutoMegaMoeConfig`.
    """
    formula = _formula(weights, activation, clamp, apply_weight_on_input)
    activation, on_input, limit = (
        formula.activation,
        formula.apply_weight_on_input,
        clamp_of(formula),
    )
    if activation not in ACTIVATIONS:
        raise MoEEpConfigError(f"activation is {activation!r}; pass one of {[*ACTIVATIONS]}.")
    parts = 1 if activation == "relu2" else 2
    x = hidden_states.double()
    y = torch.zeros_like(x)
    held = _expert_ids(weights, first_expert)
    for expert_id in topk_ids.unique().tolist():
        if expert_id < 0 or expert_id not in held:
            continue
        expert = held.index(expert_id)
        tokens, routes = (topk_ids == expert_id).nonzero(as_tuple=True)
        route_weights = topk_weights[tokens, routes].double()[:, None]
        rows = x[tokens] * route_weights if on_input else x[tokens]
        gate = up = _project(rows, weights, "w13", expert, parts)
        if parts == 2:
            gate, up = _gate_and_up(up, weights.w13_order)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        rows = _project(ACTIVATIONS[activation](gate, up), weights, "w2", expert, 1)
        y.index_add_(0, tokens, rows if on_input else rows * route_weights)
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
