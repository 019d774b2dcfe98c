"""vLLM's Marlin MoE GEMM, for quantised weights and bf16 activations."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from moe_ep import MoEEpTensors
from moe_ep.bench.peers import marlin_layout, vllm_package
from moe_ep.bench.peers.glue import Pipeline, Sorter
from moe_ep.bench.peers.problem import Prepare, Problem
from moe_ep.bench.timing import Call

torch.ops.load_library(vllm_package.FOLDER / "_moe_C_stable_libtorch.abi3.so")
_TYPES = vllm_package.load("scalar_type.py").scalar_types
_CODES = {
    "mxfp4": _TYPES.float4_e2m1f,
    "nvfp4": _TYPES.float4_e2m1f,
    "int4": _TYPES.uint4b8,
    "int4_zeros": _TYPES.uint4,
    "int8": _TYPES.uint8b128,
    "fp8_channel_bf16": _TYPES.float8_e4m3fn,
}
_TILES = (8, 16, 32, 48, 64)
_FULLEST_TILE = 0.9  # vLLM takes the first tile that the mean expert fills less than this.
_BLOCKS_PER_SM = 4


def build(problem: Problem) -> Prepare:
    """With vLLM's settings: its choice of tile, and partial sums in fp32."""
    problem = problem.in_whole_blocks()
    shape, device = problem.shape, problem.weights.w13.device
    matrices = marlin_layout.repack(problem)
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    locks = torch.zeros(sms * _BLOCKS_PER_SM, dtype=torch.int32, device=device)

    def prepare(batch: MoEEpTensors) -> dict[str, Call]:
        mean = batch.topk_ids.numel() / shape.experts
        tile = next((each for each in _TILES if mean < _FULLEST_TILE * each), _TILES[-1])
        sorter, pipeline = Sorter(batch.topk_ids, shape.experts, tile), Pipeline(shape, batch, 0)

        def multiply(
            matrix: marlin_layout.Matrix, values: torch.Tensor, _: Any, out: torch.Tensor
        ) -> None:
            torch.ops._moe_C.moe_wna16_marlin_gemm(
                *(values, out, matrix.codes, None, matrix.scales, matrix.factors, matrix.zeros),
                *(locks, sorter.order, sorter.tile_experts, sorter.starts[-1:], batch.topk_weights),
                moe_block_size=tile,
                top_k=len(out) // len(values),
                mul_topk_weights=False,
                b_type_id=_CODES[problem.format.name].id,
                size_m=len(values),
                size_n=out.shape[1],
                size_k=values.shape[1],
                use_atomic_add=False,
                use_fp32_reduce=True,
                is_zp_float=False,
                thread_k=-1,
                thread_n=-1,
                blocks_per_sm=-1,
            )

        def forward() -> torch.Tensor:
            sorter()
            return pipeline(*(partial(multiply, matrix) for matrix in matrices))

        return {"default": forward}

    return prepare
