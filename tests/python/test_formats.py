"""quantize and dequantize against torch's own casts."""

import pytest
import torch

from layer_oracle import expert_values, quantize_blocks
from layer_problem import Problem
from moe_ep import (
    MoEEpConfigError,
    MoEWeightPack,
    PrequantizedMoEWeights,
    UnquantizedMoEWeights,
    dequantize,
    quantize,
)


def same_bytes(a, b):
    return (a.dtype, a.device) == (b.dtype, b.device) and a.view(torch.uint8).equal(
        b.view(torch.uint8)
    )


@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (160, 192), (32, 32)])
def test_block_fp8_round_trip(device, hidden, intermediate):
    problem = Problem(device, "fp8_block", experts=2, hidden=hidden, intermediate=intermediate)
    pack = quantize(problem.source, "fp8_block")
    assert isinstance(pack, PrequantizedMoEWeights)
    assert pack.format == "fp8_block"
    for name in ("w13", "w2", "w13_scale", "w2_scale"):
        assert same_bytes(getattr(pack, name), getattr(problem.pack, name)), name

    values = dequantize(pack)
    assert isinstance(values, UnquantizedMoEWeights)
    gate, up, down = expert_values(problem.pack, 1)
    assert same_bytes(values.w13[1], torch.cat([gate, up]).float())
    assert same_bytes(values.w2[1], down.float())


def test_interleaved_rows_share_blocks(device):
    source = Problem(device, experts=2, intermediate=160).source
    pack = quantize(source, "fp8_block", w13_order="interleaved")
    assert all(map(same_bytes, (pack.w13, pack.w13_scale), quantize_blocks(source.w13)))


def test_a_block_of_zeros_has_scale_one(device):
    source = Problem(device, experts=2).source
    source.w2[1, 128:] = 0
    pack = quantize(source, "fp8_block")
    assert pack.w2_scale[1, 1, 0] == 1
    assert not dequantize(pack).w2[1, 128:].any()


def test_bf16_rounds_to_nearest(device):
    problem = Problem(device, experts=2)
    source = MoEWeightPack(problem.uniform(2, 64, 96), problem.uniform(2, 96, 32))
    pack = quantize(source, "bf16")
    assert same_bytes(pack.w13, source.w13.bfloat16())
    assert same_bytes(dequantize(pack).w2, source.w2.bfloat16().float())


def test_refusals(device):
    problem = Problem(device, "fp8_block", experts=2)
    with pytest.raises(MoEEpConfigError, match=r"mxfp4.*bf16.*fp8_block"):
        quantize(problem.source, "mxfp4")
    with pytest.raises(MoEEpConfigError, match="already quantised"):
        quantize(problem.pack, "fp8_block")
    with pytest.raises(TypeError, match="MoEWeightPack"):
        dequantize(problem.pack.w13)
    problem.source.w2[1, 3, 5] = float("nan")
    with pytest.raises(MoEEpConfigError, match=r"w2 .*nan"):
        quantize(problem.source, "fp8_block")
