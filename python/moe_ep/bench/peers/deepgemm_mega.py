"""DeepGEMM's Hopper mega kernel, as the only rank."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from moe_ep import MoEEpTensors
from moe_ep.bench.peers.deepgemm import deep_gemm
from moe_ep.bench.peers.glue import quantize_into
from moe_ep.bench.peers.problem import Prepare, Problem
from moe_ep.bench.timing import Call

_LONE_RANK = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)
_HIDDEN_MULTIPLE = 256
_MAX_INTERMEDIATE = 4096
_EXPERTS_AT_ONCE = 4  # Repacking takes several times the weights' memory.

_Pair = tuple[torch.Tensor, torch.Tensor]


def _mxfp4(ours: Any) -> list[_Pair]:
    """Scales go four to a word, column by column."""

    def repack(first: int) -> list[_Pair]:
        some = slice(first, first + _EXPERTS_AT_ONCE)
        pairs: list[_Pair] = deep_gemm.transform_weights_for_mega_moe(
            (ours.w13[some].view(torch.int8), ours.w13_scale[some].view(torch.int32)),
            (ours.w2[some].view(torch.int8), ours.w2_scale[some].view(torch.int32)),
        )
        return pairs

    parts = map(repack, range(0, len(ours.w13), _EXPERTS_AT_ONCE))
    return [
        (torch.cat([codes for codes, _ in part]), torch.cat([each.mT for _, each in part]).mT)
        for part in zip(*parts, strict=True)
    ]


def build(problem: Problem) -> Prepare:
    """One buffer serves every token count, as in a server."""
    # Its own check is a static assertion, which would cost a failed compilation in every cell.
    if problem.shape.intermediate > _MAX_INTERMEDIATE:
        raise ValueError(f"its kernel takes an intermediate size of at most {_MAX_INTERMEDIATE}")
    problem = problem.in_whole_blocks(_HIDDEN_MULTIPLE)
    shape, four_bits = problem.shape, problem.format.weights == "mxfp4"
    ours: Any = problem.weights
    if four_bits:
        fc1, fc2 = _mxfp4(ours)
    else:
        fc1, fc2 = deep_gemm.transform_weights_for_mega_moe(
            (ours.w13, ours.w13_scale), (ours.w2, ours.w2_scale)
        )
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(
        *(_LONE_RANK, shape.experts, max(problem.tokens), shape.top_k),
        *(shape.hidden, shape.intermediate),
        mma_type="fp8xfp4" if four_bits else "fp8xfp8",
    )

    def prepare(batch: MoEEpTensors) -> dict[str, Call]:
        x = batch.hidden_states
        tokens, hidden = x.shape
        # A router can write here, so these copies are not timed.
        buffer.topk_idx[:tokens], buffer.topk_weights[:tokens] = batch.topk_ids, batch.topk_weights

        def forward() -> torch.Tensor:
            quantize_into(batch, buffer.x, buffer.x_sf.view(torch.float32))
            output: torch.Tensor = x.new_empty(tokens, shape.hidden)
            deep_gemm.fp8_fp4_mega_moe(output, fc1, fc2, buffer)
            return output[:, :hidden]

        return {"default": forward}

    return prepare
