"""FlashInfer's Hopper mega kernels in plain CUDA, as the only rank of a process group."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from flashinfer import megamoe
from flashinfer import moe_ep as theirs
from flashinfer.moe_ep.shims.sm90 import cake_bf16, push_style_megamoe
from torch import distributed
from triton import cdiv

from moe_ep import MoEEpTensors
from moe_ep.bench.peers.glue import quantize_into
from moe_ep.bench.peers.problem import BLOCK, Prepare, Problem
from moe_ep.bench.timing import Call

_Settings = Callable[[MoEEpTensors, ExitStack], dict[str, Call]]
"""As `Prepare`, and leaves on the stack how to free what it allocates."""

_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",  # gloo always listens.
    "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",  # One rank has no use for it.
    "TORCH_SYMMMEM_IMPLICIT_POOL": "0",  # The pool would keep freed buffers.
}
_TWELVE_BIT_MAX_TOKENS = 128
_PER_ROUTE_DEFAULT_MAX_TOKENS = 8
# The MXFP4 kernel is compiled for its buffer's capacity, so batches share one, and always clamps.
_MXFP4_CAPACITY_STEP = 8448
_MXFP4_IDLE_CLAMP = 1e4
_MXFP4_MAX_INTERMEDIATE = 8192
_MXFP4_TOP_SCALE = 127 + 6  # In E8M0. Its product with any code still fits in E4M3.


@contextmanager
def _lone_rank() -> Iterator[None]:
    """A default process group that no other process can join."""
    with patch.dict(os.environ, _ENVIRONMENT):
        store = distributed.HashStore()  # type: ignore[attr-defined]
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        try:
            yield
        finally:
            distributed.destroy_process_group()


def _layer(
    problem: Problem, batch: MoEEpTensors, held: ExitStack, config: Any, weights: Any, **knobs: Any
) -> Call:
    """Capacity is the batch's size, from which FlashInfer picks its tiles and defaults."""
    shape, x = problem.shape, batch.hidden_states
    kernel = config(intermediate_size=shape.intermediate, top_k=shape.top_k, **knobs)
    layer = theirs.MoEEpLayer(
        theirs.BootstrapConfig(world_size=1, rank=0, auto_bootstrap=False, device=x.device.index),
        theirs.FleetParams(shape.experts, len(x), shape.hidden),
        weights=None,
        backend=theirs.MegaConfig(kernel, preprocess_weights=False, transformed_weights=weights),
    )
    held.callback(layer.destroy)
    hidden = x.shape[1]
    wide = x if hidden == shape.hidden else x.new_zeros(len(x), shape.hidden)
    tensors = theirs.MoEEpTensors(wide, batch.topk_ids, batch.topk_weights)

    def forward() -> torch.Tensor:
        if wide is not x:
            wide[:, :hidden] = x
        output: torch.Tensor = layer(tensors)
        return output[:, :hidden]

    return forward


def _bf16(problem: Problem) -> _Settings:
    weights = cake_bf16.make_sm90_cake_bf16_weights(problem.weights.w13, problem.weights.w2)

    def settings(batch: MoEEpTensors, held: ExitStack) -> dict[str, Call]:
        config = theirs.Sm90_Bf16_Bf16_Bf16_PushCake_MegaMoeConfig
        layer = partial(_layer, problem, batch, held, config, weights)
        calls = {"default": layer()}
        if batch.num_tokens > _PER_ROUTE_DEFAULT_MAX_TOKENS:
            calls["per_route"] = layer(combine_wire="per_route")
        return calls

    return settings


def _twelve_bit(problem: Problem) -> _Settings:
    weights = cake_bf16.make_sm90_cake_bf16_weights(problem.weights.w13, problem.weights.w2)
    weights = cake_bf16.encode_sm90_cake_wcx(weights)  # Warns of sizes that it cannot take.
    config = partial(
        theirs.Sm90_Bf16_Bf16_Bf16_PushCake_MegaMoeConfig,
        wcx_max_tokens=0 if weights.wcx is None else _TWELVE_BIT_MAX_TOKENS,
    )
    return lambda batch, held: {"default": _layer(problem, batch, held, config, weights)}


def _fp8_block(problem: Problem) -> _Settings:
    """Its preprocessor takes only bf16, so our codes and scales go in as kernel-ready weights."""
    ours: Any = problem.weights

    def alternate(gate_up: torch.Tensor, rows: int) -> torch.Tensor:
        blocks = gate_up.view(len(gate_up), 2, -1, rows, gate_up.shape[2])
        return blocks.transpose(1, 2).flatten(1, 3).contiguous()

    pack = partial(push_style_megamoe.Sm90PushWeights, w2_fp8=ours.w2, w2_sf=ours.w2_scale)
    layouts = {
        "unfused": pack(ours.w13, ours.w13_scale),
        "fused": pack(
            alternate(ours.w13, BLOCK), alternate(ours.w13_scale, 1), w13_interleaved=True
        ),
    }
    config = partial(
        theirs.Sm90_Fp8_Fp8_Bf16_PushCuda_MegaMoeConfig, combine_dtype="bf16", grouped_combine=False
    )
    return lambda batch, held: {
        name: _layer(problem, batch, held, config, weights, fuse_fc1_epilogue=name == "fused")
        for name, weights in layouts.items()
    }


def _mxfp4_matrix(
    codes: torch.Tensor, scales: torch.Tensor
) -> tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor]:
    """Codes and scales as the kernel takes them, and the factor that each expert's scales lost.

    Of every eight codes, byte b holds code b in its high half and code b + 4 in its low half.
    """
    eights = torch.stack([codes & 15, codes >> 4], dim=-1).view(*codes.shape[:2], -1, 8)
    packed = (eights[..., :4] << 4 | eights[..., 4:]).flatten(2)
    excess = scales.amax(dim=(1, 2)).int() - _MXFP4_TOP_SCALE
    shifted = (scales - excess[:, None, None]).clamp(min=0).to(torch.uint8)
    return (packed, shifted), excess.float().exp2()


def _mxfp4_fp8(problem: Problem) -> _Settings:
    shape = problem.shape
    # Its own check is a static assertion, which would cost a failed compilation in every cell.
    if shape.intermediate > (widest := min(shape.hidden // 2, _MXFP4_MAX_INTERMEDIATE)):
        raise ValueError(f"its kernel takes an intermediate size of at most {widest} here")
    ours: Any = problem.weights
    experts = []
    for index in range(shape.experts):  # Repacking takes several times the weights' memory.
        one = slice(index, index + 1)
        fc1, factor1 = _mxfp4_matrix(ours.w13[one], ours.w13_scale[one])
        fc2, factor2 = _mxfp4_matrix(ours.w2[one], ours.w2_scale[one])
        experts.append((*megamoe.transform_mxfp4_weights_for_mega_moe(fc1, fc2), factor1, factor2))
    w13, w2, factors1, factors2 = map(torch.cat, zip(*experts, strict=True))

    def settings(batch: MoEEpTensors, held: ExitStack) -> dict[str, Call]:
        x = batch.hidden_states
        tokens, hidden = x.shape
        capacity = cdiv(tokens, _MXFP4_CAPACITY_STEP) * _MXFP4_CAPACITY_STEP
        buffer = megamoe.MegaMoESymmBuffer(
            *(distributed.group.WORLD, shape.experts, capacity, shape.top_k),
            *(shape.hidden, shape.intermediate, _MXFP4_IDLE_CLAMP),
        )
        held.callback(buffer.destroy)
        # A router can write here, so these copies are not timed.
        buffer.topk_idx[:tokens], buffer.topk_weights[:tokens] = batch.topk_ids, batch.topk_weights
        buffer.commit_staged(tokens)

        def forward() -> torch.Tensor:
            quantize_into(batch, buffer.x, buffer.x_sf)
            output: torch.Tensor = x.new_empty(tokens, shape.hidden)
            megamoe.mxfp4_mega_moe(
                output, w13, w2, buffer, l1_global_scales=factors1, l2_global_scales=factors2
            )
            return output[:, :hidden]

        return {"default": forward}

    return settings


# With the multiple that each kernel wants of the hidden size.
_KERNELS = {"bf16": (_bf16, 256), "fp8_block": (_fp8_block, BLOCK), "mxfp4_fp8": (_mxfp4_fp8, 256)}


def build(problem: Problem, *, twelve_bit: bool = False) -> Prepare:
    """A batch's calls and workspaces last until the next batch, or until the result is dropped."""
    kernel, multiple = (_twelve_bit, 256) if twelve_bit else _KERNELS[problem.format.name]
    settings, held = kernel(problem.in_whole_blocks(multiple)), ExitStack()

    def prepare(batch: MoEEpTensors) -> dict[str, Call]:
        held.close()
        held.enter_context(_lone_rank())
        return settings(batch, held)

    weakref.finalize(prepare, held.close)
    return prepare
