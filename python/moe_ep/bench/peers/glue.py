"""The buffers and launches around a peer's two GEMMs, in the three layouts that peers take."""

from __future__ import annotations

from collections.abc import Callable

import torch
from triton import cdiv, next_power_of_2

from moe_ep import MoEEpTensors
from moe_ep.bench.peers import kernels
from moe_ep.bench.peers.problem import BLOCK
from moe_ep.workload.shapes import Shape

WHOLE_ROW = 1 << 30
"""As a group size: one scale for each row."""

_CHUNK = 1024
_SORT_CHUNK = 256


class Rows:
    """A GEMM's input: bf16 or, with `group`, E4M3 and a float32 scale for each group of columns.

    With `capacity`, the scales of each expert's `capacity` rows are stored column by column.
    """

    def __init__(
        self, count: int, width: int, group: int, device: torch.device, capacity: int = 0
    ) -> None:
        self.group = min(group, next_power_of_2(width))
        dtype = torch.float8_e4m3fn if group else torch.bfloat16
        self.values = torch.zeros(count, width, dtype=dtype, device=device)
        self.scales: torch.Tensor | None = None
        if group:
            groups = cdiv(width, group)
            size = (count // capacity, groups, capacity) if capacity else (count, groups)
            self.scales = torch.zeros(size, device=device)


def quantize_into(batch: MoEEpTensors, values: torch.Tensor, scales: torch.Tensor) -> None:
    """Writes the tokens in block FP8 to the first rows of a buffer, which may be wider."""
    x, width, warps = batch.hidden_states, values.shape[1], 8
    kernels.scatter[len(x),](
        *(x, batch.topk_ids, None, None, values, scales, x.shape[1], width),
        *(batch.topk_ids.shape[1], 0, next_power_of_2(width), BLOCK, 32 * warps),
        num_warps=warps,
    )


Gemm = Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor], object]
"""Multiplies values and their scales into a bf16 output."""


class Sorter:
    """Sorts a batch's pairs by expert. Expert e gets rows `starts[e]` to `starts[e + 1]`.

    Without `tile`, `rows` gets each pair's row. With it, every expert's rows are whole tiles:
    `order` gets each row's pair, or for padding the number of pairs, and `tile_experts` each
    tile's expert.
    """

    def __init__(self, ids: torch.Tensor, experts: int, tile: int | None = None) -> None:
        self._ids, self._experts, self._tile = ids, experts, tile or 1
        pairs = ids.numel()
        tiles = cdiv(pairs + min(pairs, experts) * (self._tile - 1), self._tile)
        self.starts = ids.new_zeros(experts + 1)
        self.rows = None if tile else ids.new_zeros(pairs)
        self.order = ids.new_zeros(tiles * tile) if tile else None
        self.tile_experts = ids.new_zeros(tiles) if tile else None
        self._counters = ids.new_zeros(experts, kernels.COUNTER_STRIDE.value)
        self._ranks = ids.new_zeros(pairs)

    def __call__(self) -> None:
        ids, experts, pairs = self._ids, self._experts, self._ids.numel()
        common = (self.starts, self.tile_experts, self.order, self.rows, pairs, self._tile)
        bins = max(128, next_power_of_2(experts))
        if pairs <= _CHUNK:
            kernels.sort_few[experts,](ids, *common, bins, _CHUNK, num_warps=8)
            return
        chunks = cdiv(pairs, _SORT_CHUNK)
        self._counters.zero_()
        kernels.count[chunks,](ids, self._counters, self._ranks, pairs, _SORT_CHUNK)
        kernels.sort_counted[max(chunks, experts),](
            ids, self._counters, self._ranks, *common, experts, bins, _SORT_CHUNK
        )


class Pipeline:
    """One batch's whole forward, given the GEMMs. `shape` may be wider than the batch's tokens.

    By default, the GEMMs gather tokens themselves and results are in the order of the pairs. With
    `rows`, which a `Sorter` fills, tokens are copied to those rows. With `capacity`, they are
    copied to that many rows for each expert, and `counts` says how many are in use.
    """

    def __init__(
        self,
        shape: Shape,
        batch: MoEEpTensors,
        group: int,
        *,
        rows: torch.Tensor | None = None,
        capacity: int = 0,
    ) -> None:
        x, ids = batch.hidden_states, batch.topk_ids
        self._shape, self._batch, self._capacity = shape, batch, capacity
        self._rows = ids.new_zeros(ids.numel()) if capacity else rows
        self.counts = ids.new_zeros(shape.experts) if capacity else None
        count = shape.experts * capacity or ids.numel()
        self._staged = None
        if self._rows is not None or group or x.shape[1] != shape.hidden:
            staged = len(x) if self._rows is None else count
            self._staged = Rows(staged, shape.hidden, group, x.device, capacity)
        self._gate_up = x.new_zeros(count, 2 * shape.intermediate)
        self._inner = Rows(count, shape.intermediate, group, x.device, capacity)
        self._results = x.new_zeros(count, shape.hidden)

    def __call__(self, fc1: Gemm, fc2: Gemm) -> torch.Tensor:
        shape, rows, inner = self._shape, self._rows, self._inner
        x, ids = self._batch.hidden_states, self._batch.topk_ids
        tokens, hidden = x.shape
        fc1(*self._stage(), self._gate_up)
        chunk = max(_CHUNK, inner.group)
        kernels.activate[ids.numel(), cdiv(shape.intermediate, chunk)](
            *(self._gate_up, ids, rows, inner.values, inner.scales, shape.intermediate),
            *(self._capacity, chunk, inner.group, self._capacity > 0),
            num_warps=4 if chunk <= 4 * _CHUNK else 16,
        )
        fc2(inner.values, inner.scales, self._results)
        out = torch.empty_like(x)
        kernels.combine[tokens, cdiv(hidden, _CHUNK)](
            *(self._results, ids, rows, self._batch.topk_weights, out),
            *(hidden, shape.hidden, shape.top_k, _CHUNK),
        )
        return out

    def _stage(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        x, shape, staged = self._batch.hidden_states, self._shape, self._staged
        if staged is None:
            return x, None
        if self.counts is not None:
            self.counts.zero_()
        warps = 8
        kernels.scatter[len(x),](
            *(x, self._batch.topk_ids, self.counts, self._rows, staged.values, staged.scales),
            *(x.shape[1], shape.hidden, shape.top_k, self._capacity),
            *(next_power_of_2(shape.hidden), staged.group, 32 * warps),
            num_warps=warps,
        )
        return staged.values, staged.scales
