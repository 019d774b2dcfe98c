"""DeepGEMM's masked grouped GEMM, in six launches: clear the counts, scatter and quantise, fc1,
activate and quantise, fc2, combine.
"""

from __future__ import annotations

from functools import partial

import torch
from triton import cdiv

from moe_ep import MoEEpTensors
from moe_ep.bench.peers import vllm_package
from moe_ep.bench.peers.glue import Gemm, Pipeline
from moe_ep.bench.peers.problem import BLOCK, Prepare, Problem
from moe_ep.bench.timing import Call

deep_gemm = vllm_package.load("third_party/deep_gemm/__init__.py")

# DeepGEMM stores whole tiles, so an expert's rows must be a multiple of the tallest.
_TALLEST_TILE = 256
_SHORTEST_FULL_TILE = 64


def build(problem: Problem) -> Prepare:
    """Per-tensor FP8 runs as block FP8 whose scales repeat."""
    problem = problem.in_whole_blocks()
    shape, fp8 = problem.shape, problem.format.activations == "fp8"
    deep_gemm.set_pdl(True)
    matrices = []
    for name, parts, rows, columns in shape.matrices:
        scales = getattr(problem.weights, f"{name}_scale")
        if problem.format.weights == "fp8_tensor":
            scales = scales.view(-1, parts, 1, 1).repeat(1, 1, rows // BLOCK, columns // BLOCK)
            scales = scales.flatten(1, 2)
        matrices.append((getattr(problem.weights, name), scales))

    def gemm(index: int, counts: torch.Tensor | None, expected_rows: int) -> Gemm:
        def multiply(values: torch.Tensor, scales: torch.Tensor | None, out: torch.Tensor) -> None:
            values, out = (each.unflatten(0, (shape.experts, -1)) for each in (values, out))
            if scales is None:
                deep_gemm.m_grouped_bf16_gemm_nt_masked(
                    values, matrices[index][0], out, counts, expected_rows
                )
            else:
                deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(
                    (values, scales.mT), matrices[index], out, counts, expected_rows
                )

        return multiply

    def prepare(batch: MoEEpTensors) -> dict[str, Call]:
        used = batch.topk_ids[batch.topk_ids >= 0]
        fullest = int(used.bincount(minlength=1).max().clamp(min=1))
        capacity = cdiv(fullest, _TALLEST_TILE) * _TALLEST_TILE
        pipeline = Pipeline(shape, batch, BLOCK if fp8 else 0, capacity=capacity)
        # The hint picks the tile. Servers give the mean; the fullest expert's can save a pass.
        hints = [max(1, cdiv(len(used), shape.experts))]
        if cdiv(hints[0], _SHORTEST_FULL_TILE) < cdiv(fullest, _SHORTEST_FULL_TILE):
            hints.append(fullest)
        return {
            f"expected_m={hint}": partial(
                pipeline, gemm(0, pipeline.counts, hint), gemm(1, pipeline.counts, hint)
            )
            for hint in hints
        }

    return prepare
