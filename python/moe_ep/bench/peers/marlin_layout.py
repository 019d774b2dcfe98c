"""Our weights in the order of Marlin's fragments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from moe_ep.bench.peers.problem import Problem

# Marlin moves a code's bits into a bf16 as they are, and leaves the exponent's bias to a scale.
_E4M3_BIAS = 2.0**120
_NVFP4_BIAS = 2.0**119


@dataclass(frozen=True)
class Matrix:
    """All experts' fc1 or fc2. `factors` has a global scale for each expert."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    factors: torch.Tensor | None


def _swapped(tensor: torch.Tensor, *sizes: int) -> torch.Tensor:
    """Cuts the last axis into blocks of `sizes`, and swaps the first two axes of each."""
    return torch.unflatten(tensor, 2, (-1, *sizes)).transpose(3, 4).flatten(2)


def _codes(codes: torch.Tensor, four_bits: bool) -> torch.Tensor:
    """In tiles of 64 rows and 16 columns, where a lane has 8 rows and 2 pairs of columns."""
    experts, rows, _ = codes.shape
    # Rows: tile, 16s, 8s, ones. Columns: tile, 8s, pairs, and for bytes the ones.
    tiles = codes.view(experts, rows // 64, 4, 2, 8, -1, 2, 4, 1 if four_bits else 2)
    if four_bits:
        near, far = tiles.unbind(6)
        tiles = torch.cat([near & 15 | far << 4, near >> 4 | far & 240], dim=7)
        tiles = tiles.permute(0, 5, 1, 4, 6, 2, 7, 3)
    else:
        tiles = tiles.permute(0, 5, 1, 4, 7, 2, 3, 8, 6)
    return tiles.flatten(2).contiguous().view(torch.int32)


def _scales(scales: torch.Tensor) -> torch.Tensor:
    by_group = scales.mT
    if scales.dtype == torch.float32:  # One for each row of FP8.
        return _swapped(by_group.bfloat16() * _E4M3_BIAS, 4, 4, 2)
    if scales.dtype == torch.bfloat16:
        return _swapped(by_group, 8, 8)
    stored = torch.float8_e8m0fnu
    if scales.dtype == torch.float8_e4m3fn:  # It becomes an unsigned E5M3, 128 times as large.
        by_group = ((by_group.half() * 128).view(torch.int16) >> 7).to(torch.uint8)
        stored = scales.dtype
    return _swapped(_swapped(by_group, 8, 8), 2, 2).view(stored)


def _zeros(zeros: torch.Tensor) -> torch.Tensor:
    nibbles = _swapped(_swapped(zeros.mT, 8, 8), 4, 2)
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(torch.int32)


def repack(problem: Problem) -> list[Matrix]:
    """fc1 and fc2, of a problem in whole blocks."""
    stored = problem.format
    weights: Any = problem.weights
    factors = {}
    if stored.global_scale:  # Gate and up share one, so what up has over gate moves to fc2.
        gate, up = weights.w13_global_scale.unbind(1)
        factors["w13"] = gate * _NVFP4_BIAS
        factors["w2"] = weights.w2_global_scale * (up / gate) * _NVFP4_BIAS
    matrices = []
    for name in ("w13", "w2"):
        codes = getattr(weights, name).view(torch.uint8)
        matrices.append(
            Matrix(
                _codes(
                    codes ^ 128 if stored.weights == "int8" else codes, stored.codes_per_item > 1
                ),
                _scales(getattr(weights, f"{name}_scale")),
                _zeros(getattr(weights, f"{name}_zero_point")) if stored.zero_points else None,
                factors.get(name),
            )
        )
    return matrices
