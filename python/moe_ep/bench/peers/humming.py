"""Humming's quantised MoE GEMMs, indexed and grouped, with the tiles that its heuristics choose."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
from humming.forward import humming_forward
from humming.kernel.humming import HummingKernel
from humming.ops import get_stream_k_locks_numel
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_and_transform_humming_tensors
from humming.tune import get_heuristics_config

from moe_ep import MoEEpTensors
from moe_ep.bench.peers.glue import WHOLE_ROW, Pipeline, Sorter
from moe_ep.bench.peers.problem import BLOCK, Prepare, Problem
from moe_ep.bench.timing import Call

_INDEXED, _GROUPED = "indexed", "grouped_contiguous"
# The grouped layout costs a copy of the tokens, which only full tiles can earn back.
_GROUPED_MIN_ROWS = 32
_CODES = {"mxfp4": "float4e2m1", "nvfp4": "float4e2m1", "int4": "uint4", "int8": "uint8"}
_SCALES = {
    torch.uint8: "float8e8m0",
    torch.float8_e4m3fn: "float8e4m3",
    torch.bfloat16: "bfloat16",
}


def _input_group(problem: Problem) -> int:
    """Humming does not pair MXFP8's groups of 32 with inputs in groups of 128."""
    if problem.format.activations == "bf16":
        return 0
    return WHOLE_ROW if problem.format.weights == "mxfp8" else BLOCK


def _describe(problem: Problem, name: str, rows: int) -> tuple[Any, dict[str, torch.Tensor]]:
    """A matrix in Humming's terms. Gate and up may differ in a factor, which goes on each row."""
    stored, weights = problem.format, problem.weights
    scales = getattr(weights, f"{name}_scale")

    def on_rows(factors: torch.Tensor) -> torch.Tensor:
        return factors.view(len(factors), -1).repeat_interleave(rows, dim=1).bfloat16()

    tensors = {"weight": getattr(weights, name).view(torch.int32), "weight_scale": scales}
    schema: dict[str, Any] = {"b_dtype": _CODES.get(stored.weights, "float8e4m3")}
    if stored.weights == "int8":
        tensors["weight"] = (getattr(weights, name) ^ -128).view(torch.int32)
    if stored.zero_points:  # A word holds those of eight rows.
        zeros = getattr(weights, f"{name}_zero_point").mT.contiguous()
        words = (zeros[..., ::2] | zeros[..., 1::2] << 4).view(torch.int32)
        schema["has_zero_point"], tensors["zero_point"] = True, words.mT.contiguous()
    if stored.weights == "fp8_channel":
        tensors["weight_scale"] = scales.bfloat16()
    elif stored.weights == "fp8_tensor":
        tensors["weight_scale"] = on_rows(scales)[..., None]
    elif stored.weights == "fp8_block":
        schema |= {"weight_scale_group_size": BLOCK, "weight_scale_group_size_n": BLOCK}
    else:
        schema |= {"weight_scale_group_size": stored.group[1], "bs_dtype": _SCALES[scales.dtype]}
        if scales.dtype == torch.uint8:
            tensors["weight_scale"] = scales.view(torch.float8_e8m0fnu)
    if stored.global_scale:
        factors = getattr(weights, f"{name}_global_scale")
        schema["weight_scale_2_type"] = "tensor" if factors.dim() == 1 else "channel"
        tensors["weight_scale_2"] = factors if factors.dim() == 1 else on_rows(factors)
    return HummingWeightSchema(**schema), tensors


def _layouts(problem: Problem, tokens: int) -> list[str]:
    shape = problem.shape
    many = tokens * shape.top_k >= _GROUPED_MIN_ROWS * shape.experts
    return [_INDEXED, _GROUPED] if many else [_INDEXED]


class _Matrix:
    """fc1's or fc2's weights, repacked, and its tuning for each layout and number of pairs."""

    def __init__(self, problem: Problem, name: str, parts: int, rows: int, columns: int) -> None:
        schema, tensors = _describe(problem, name, rows)
        group, device = _input_group(problem), problem.weights.w13.device
        inputs = HummingInputSchema(
            a_dtype="float8e4m3" if group else "bfloat16",
            input_scale_group_size=0 if group == WHOLE_ROW else group,
        )
        self._config, self._tensors = prepare_and_transform_humming_tensors(
            *(tensors, parts * rows, columns, schema, inputs, problem.shape.experts),
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
            device=device,
        )
        locks = get_stream_k_locks_numel(device.index)
        self._locks = torch.zeros(locks, dtype=torch.int32, device=device)
        self._tunings: dict[str, dict[int, Any]] = {_INDEXED: {}, _GROUPED: {}}
        for tokens in problem.tokens:
            pairs = tokens * problem.shape.top_k
            for layout in _layouts(problem, tokens):
                self._tunings[layout][pairs] = get_heuristics_config(
                    self._config, pairs, gemm_type=layout, device=device
                )

    def _configs(self, layout: str) -> dict[str, str]:
        intervals = [[pairs - 1, pairs, each] for pairs, each in self._tunings[layout].items()]
        compute = {"gemm_type": layout}
        return {"compute_config": json.dumps(compute), "tuning_config": json.dumps(intervals)}

    def compile(self, layout: str) -> None:
        """Compiles the layout's kernels for all token counts, in parallel."""
        if self._tunings[layout]:
            layer, device = self._config.to_str(), self._locks.device.index
            HummingKernel.prepare_kernels(layer, **self._configs(layout), device=device)

    def tile(self, pairs: int) -> int:
        """The rows of a tile in the indexed layout."""
        return int(self._tunings[_INDEXED][pairs]["block_shape"][0])

    def multiply(
        self,
        values: torch.Tensor,
        scales: torch.Tensor | None,
        out: torch.Tensor,
        sorter: Sorter,
    ) -> None:
        """In the layout that `sorter` makes."""
        layout = _GROUPED if sorter.order is None else _INDEXED
        routing: dict[str, Any] = {"expert_layout": sorter.starts}
        if layout == _INDEXED:
            routing = {
                "sorted_ids": sorter.order,
                "expert_ids": sorter.tile_experts,
                "num_tokens_padded": sorter.starts[-1:],
                "top_k": len(out) // len(values),
            }
        humming_forward(
            self._config,
            values,
            **self._tensors,
            **routing,
            outputs=out,
            input_scale=scales,
            locks=self._locks,
            valid_shape_m=len(out),
            **self._configs(layout),
        )


def build(problem: Problem) -> Prepare:
    """Humming pads sizes itself, except for whole groups of 128 inputs or weights."""
    group = _input_group(problem)
    if BLOCK in (group, problem.format.group[1]):
        problem = problem.in_whole_blocks()
    shape = problem.shape
    matrices = [_Matrix(problem, *matrix) for matrix in shape.matrices]
    with ThreadPoolExecutor() as pool:
        list(pool.map(_Matrix.compile, 2 * matrices, [_INDEXED, _INDEXED, _GROUPED, _GROUPED]))

    def forward_in(layout: str, batch: MoEEpTensors) -> Call:
        ids = batch.topk_ids
        # The GEMMs share a sorter unless their tiles differ.
        sorter_for = cache(partial(Sorter, ids, shape.experts))
        sorters = [
            sorter_for(matrix.tile(ids.numel()) if layout == _INDEXED else None)
            for matrix in matrices
        ]
        pipeline = Pipeline(shape, batch, group, rows=sorters[0].rows)
        fc1, fc2 = (partial(m.multiply, sorter=s) for m, s in zip(matrices, sorters, strict=True))

        def forward() -> torch.Tensor:
            for sort in dict.fromkeys(sorters):
                sort()
            return pipeline(fc1, fc2)

        return forward

    return lambda batch: {
        layout: forward_in(layout, batch) for layout in _layouts(problem, batch.num_tokens)
    }
