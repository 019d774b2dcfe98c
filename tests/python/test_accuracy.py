"""The accuracy and shape promises, and the ways that weights can be given."""

from dataclasses import replace

import pytest
import torch

from format_oracle import (
    E8M0,
    as_bytes,
    quantize_blocks,
    quantize_nvfp4,
    scale_values,
    split_halves,
)
from layer_problem import Problem, map_tensors, same_bits
from moe_ep import MoEWeightPack, dequantize

UNEVEN_TOKENS = [16, 0, 5, 1, 11, 0, 16, 3]


@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 256), (2880, 2880), (2688, 1856)])
def test_every_format_on_one_and_four_ranks(device, mode, hidden, intermediate):
    if device == "cpu":  # One long side at a time.
        hidden, intermediate = (hidden, 192) if hidden == intermediate else (128, intermediate)
    problem = Problem(device, mode, 4, 4, 2, hidden, intermediate, capacity=64)
    counts = [3, 0, 1, 4] if device == "cpu" else [40, 0, 1, 23]
    problem.run_on_one_and_four_ranks(problem.batches(counts))


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_uneven_and_empty_ranks(device, weight_format, ranks):
    problem = Problem(device, weight_format, ranks, experts=16, top_k=4)
    turns = [UNEVEN_TOKENS[shift:] + UNEVEN_TOKENS[:shift] for shift in range(4)]
    problem.run_checked(*(problem.batches(counts[:ranks]) for counts in turns))


@pytest.mark.parametrize(
    ("hidden", "intermediate"), [(32, 32), (96, 160), (160, 96), (288, 192), (640, 64), (64, 544)]
)
def test_sizes_with_partial_blocks(device, kernel_mode, hidden, intermediate):
    problem = Problem(device, kernel_mode, hidden=hidden, intermediate=intermediate)
    problem.run_checked(problem.batches([16, 7]))


@pytest.mark.parametrize(("hidden", "intermediate"), [(32768, 32), (32, 32768)])
def test_largest_widths(device, weight_format, hidden, intermediate):
    problem = Problem(device, weight_format, experts=2, hidden=hidden, intermediate=intermediate)
    problem.run_checked(problem.batches([3, 2]))


@pytest.mark.parametrize(
    ("hidden", "intermediate", "top_k"),
    [(2880, 2880, 4), (2688, 1856, 6), (4096, 1024, 10), (3584, 3072, 16), (1024, 2688, 22)],
)
def test_model_shapes(device, weight_format, hidden, intermediate, top_k):
    if device == "cpu":  # Small enough for the CPU, with the same partial last blocks.
        hidden, intermediate = 128 + hidden % 128, 128 + intermediate % 128
    problem = Problem(device, weight_format, 2, 32, top_k, hidden, intermediate)
    problem.run_checked(problem.batches())


@pytest.mark.parametrize(("experts", "top_k"), [(896, 16), (1280, 16), (4096, 32)])
def test_many_experts(device, weight_format, experts, top_k):
    problem = Problem(device, weight_format, 4, experts, top_k, hidden=128, intermediate=32)
    batches = problem.batches([2, 1, 0, 2])
    batches[0].topk_ids[0, :2] = torch.tensor([experts - 1, 0])
    problem.run_checked(batches)


def test_sixty_four_ranks():
    problem = Problem("cpu", ranks=64, experts=64, hidden=32, intermediate=32, capacity=2)
    problem.run_checked(problem.batches([rank % 3 for rank in range(64)]))


@pytest.mark.parametrize("gain", [0.0, 2.0**-20, 2.0**10])
def test_token_magnitudes(device, kernel_mode, gain):
    problem = Problem(device, kernel_mode)
    batches = problem.batches()
    for t in batches:
        t.hidden_states *= gain
        t.hidden_states[::2, :128] = 0  # A scale block of zeros.
        t.topk_weights[::3] *= -1
    problem.run_checked(batches)


@pytest.mark.parametrize("order", ["up_gate", "interleaved"])
def test_scales_and_biases_follow_the_order_of_w13(device, mode, order):
    problem = Problem(device, mode, intermediate=160, options={"w13_order": order}, biases=True)
    problem.run_checked(problem.batches())


@pytest.mark.parametrize("order", ["gate_up", "up_gate", "interleaved"])
def test_one_half_of_w13_ten_times_the_other(device, mode, order):
    """Gate and up then differ in their global, per-tensor or block scales."""
    problem = Problem(device, mode, experts=4, intermediate=160, options={"w13_order": order})
    split_halves(problem.source.w13[1::2], order, 1)[order != "up_gate"].mul_(10)
    problem.requantize()
    problem.run_checked(problem.batches())


@pytest.mark.parametrize("mode", ["fp8_tensor", "fp8_tensor+bf16", "nvfp4"])
def test_one_scale_for_both_halves_of_w13(device, mode):
    problem = Problem(device, mode)
    name = "w13_global_scale" if mode == "nvfp4" else "w13_scale"
    problem.pack = replace(problem.pack, **{name: getattr(problem.pack, name)[:, 1]})
    problem.run_checked(problem.batches())


def test_nvfp4_without_global_scales(device):
    problem = Problem(device, "nvfp4")
    (w13, w13_scale), (w2, w2_scale) = map(quantize_nvfp4, (problem.source.w13, problem.source.w2))
    problem.pack = MoEWeightPack(w13, w2, w13_scale, w2_scale)
    problem.run_checked(problem.batches())


@pytest.mark.parametrize(
    ("mode", "codes", "scales"),
    [
        ("mxfp4", torch.float4_e2m1fn_x2, E8M0),
        ("mxfp4", torch.int8, torch.uint8),
        ("mxfp4+fp8", torch.int8, torch.float32),
        ("mxfp8", torch.float8_e4m3fn, torch.uint8),
        ("nvfp4", torch.float4_e2m1fn_x2, torch.float8_e4m3fn),
        ("int4", torch.int32, torch.float16),
        ("int4_128+fp8", torch.int32, torch.float32),
    ],
    ids=str,
)
def test_every_dtype_that_holds_a_format(device, mode, codes, scales):
    def convert(scale):
        return scale.view(scales) if scales.itemsize == 1 else scale_values(scale).to(scales)

    problem = Problem(device, mode)
    pack, t = problem.pack, problem.batch(16)
    given = replace(
        pack,
        w13=pack.w13.view(codes),
        w2=pack.w2.view(codes),
        w13_scale=convert(pack.w13_scale),
        w2_scale=convert(pack.w2_scale),
    )
    assert same_bits(problem.layer(weights=given)(t), problem.layer()(t))
    assert torch.equal(dequantize(given).w13, dequantize(pack).w13)


@pytest.mark.parametrize("intermediate", [32, 64, 160, 192])
def test_w13_scales_blocked_across_gate_and_up(device, intermediate):
    problem = Problem(device, "fp8_block", intermediate=intermediate)
    w13, scale = quantize_blocks(problem.source.w13)
    problem.pack = MoEWeightPack(w13, problem.pack.w2, scale, problem.pack.w2_scale)
    problem.run_checked(problem.batches())


def test_strided_weights(device, mode):
    def transposed_in_memory(tensor):
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)

    problem = Problem(device, mode, hidden=160, intermediate=192, biases=True)
    strided = map_tensors(lambda tensor: as_bytes(transposed_in_memory, tensor), problem.pack)
    t = problem.batch(16)
    assert same_bits(problem.layer(weights=strided)(t), problem.layer()(t))


def test_numpy_weights():
    problem = Problem("cpu")
    t = problem.batch(16)
    arrays = MoEWeightPack(problem.pack.w13.float().numpy(), problem.pack.w2.float().numpy())
    assert same_bits(problem.layer(weights=arrays)(t), problem.layer()(t))
