"""The accuracy and shape promises, and the ways that weights can be given."""

import pytest
import torch

from layer_oracle import quantize_blocks, values_of
from layer_problem import Problem, same_bits
from moe_ep import MoEWeightPack

UNEVEN_TOKENS = [16, 0, 5, 1, 11, 0, 16, 3]


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_uneven_and_empty_ranks(device, weight_format, ranks):
    problem = Problem(device, weight_format, ranks, experts=16, top_k=4)
    turns = [UNEVEN_TOKENS[shift:] + UNEVEN_TOKENS[:shift] for shift in range(4)]
    problem.run_checked(*(problem.batches(counts[:ranks]) for counts in turns))


@pytest.mark.parametrize(
    ("hidden", "intermediate"), [(32, 32), (96, 160), (160, 96), (288, 192), (640, 64), (64, 544)]
)
def test_sizes_with_partial_blocks(device, weight_format, hidden, intermediate):
    problem = Problem(device, weight_format, hidden=hidden, intermediate=intermediate)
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


def test_clamp(device, weight_format):
    problem = Problem(device, weight_format, options={"clamp": 10.0})
    batches = problem.batches()
    for t in batches:
        t.hidden_states *= 8  # Gate and up reach +-30.
    (clamped,) = problem.run_checked(batches)
    (free,) = Problem(device, weight_format).run(batches)
    assert clamped[0].float().norm() < 0.8 * free[0].float().norm()


@pytest.mark.parametrize("gain", [0.0, 2.0**-20, 2.0**10])
def test_token_magnitudes(device, weight_format, gain):
    problem = Problem(device, weight_format)
    batches = problem.batches()
    for t in batches:
        t.hidden_states *= gain
        t.hidden_states[::2, :128] = 0  # A scale block of zeros.
        t.topk_weights[::3] *= -1
    problem.run_checked(batches)


@pytest.mark.parametrize("intermediate", [128, 160])
def test_up_before_gate(device, weight_format, intermediate):
    problem = Problem(device, weight_format, intermediate=intermediate)
    pack, t = problem.pack, problem.batch(16)
    w13 = pack.w13.view(torch.uint8).roll(intermediate, 1).view(pack.w13.dtype)
    scale = pack.w13_scale
    scale = scale if scale is None else scale.roll(scale.shape[1] // 2, 1)
    swapped = MoEWeightPack(w13, pack.w2, scale, pack.w2_scale)
    assert same_bits(problem.layer(weights=swapped, w13_order="up_gate")(t), problem.layer()(t))


@pytest.mark.parametrize("intermediate", [128, 160])
def test_interleaved_gate_and_up(device, weight_format, intermediate):
    problem = Problem(device, weight_format, intermediate=intermediate)
    pack, t = problem.pack, problem.batch(16)
    w13, scale = torch.stack(problem.source.w13.chunk(2, 1), 2).flatten(1, 2), None
    if weight_format == "fp8_block":  # Scale blocks follow the stored rows.
        w13, scale = quantize_blocks(w13)
        values = values_of(w13, scale)
        gate_up = torch.cat([values[:, 0::2], values[:, 1::2]], 1)
        problem.pack = MoEWeightPack(gate_up, values_of(pack.w2, pack.w2_scale))
    given = MoEWeightPack(w13, pack.w2, scale, pack.w2_scale)
    problem.assert_accurate([t], [problem.layer(weights=given, w13_order="interleaved")(t)])


@pytest.mark.parametrize("intermediate", [32, 64, 160, 192])
def test_w13_scales_blocked_across_gate_and_up(device, intermediate):
    problem = Problem(device, "fp8_block", intermediate=intermediate)
    w13, scale = quantize_blocks(problem.source.w13)
    problem.pack = MoEWeightPack(w13, problem.pack.w2, scale, problem.pack.w2_scale)
    problem.run_checked(problem.batches())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_unquantised_weights_are_converted_to_the_format(device, weight_format, dtype):
    problem = Problem(device, weight_format, hidden=160, intermediate=192)
    t = problem.batch(16)
    source = MoEWeightPack(problem.source.w13.to(dtype), problem.source.w2.to(dtype))
    layer = problem.layer(weights=source, weight_format=weight_format)
    assert layer.describe()["weight_format"] == weight_format
    assert same_bits(layer(t), problem.layer()(t))


def test_strided_weights(device, weight_format):
    problem = Problem(device, weight_format, hidden=160, intermediate=192)
    pack, t = problem.pack, problem.batch(16)
    tensors = (pack.w13, pack.w2, pack.w13_scale, pack.w2_scale)
    strided = MoEWeightPack(*(w if w is None else w.mT.contiguous().mT for w in tensors))
    assert same_bits(problem.layer(weights=strided)(t), problem.layer()(t))


def test_numpy_weights():
    problem = Problem("cpu")
    t = problem.batch(16)
    arrays = MoEWeightPack(problem.pack.w13.float().numpy(), problem.pack.w2.float().numpy())
    assert same_bits(problem.layer(weights=arrays)(t), problem.layer()(t))
