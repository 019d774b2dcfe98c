"""Activations, clamps, biases and the place of the routing weight."""

from dataclasses import replace

import pytest
import torch

from layer_oracle import ACTIVATIONS
from layer_problem import Problem, same_bits

# Options, whether there are biases, and the tokens' gain. At a gain of 8, gate and up reach +-30.
VARIANTS = {
    "plain": ({}, False, 1),
    "large": ({"w13_order": "up_gate"}, True, 8),
    "clamped_on_input": (
        {"clamp": 2.5, "w13_order": "interleaved", "apply_weight_on_input": True},
        True,
        3,
    ),
}


def scaled_batches(problem, gain, counts=None):
    batches = problem.batches(counts)
    for t in batches:
        t.hidden_states *= gain
    return batches


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_on_one_and_four_ranks(device, kernel_mode, activation, variant):
    options, biases, gain = VARIANTS[variant]
    options = options | {"activation": activation}
    problem = Problem(device, kernel_mode, 4, 4, 2, 160, 288, 32, options=options, biases=biases)
    problem.run_on_one_and_four_ranks(scaled_batches(problem, gain, [13, 0, 1, 6]))


@pytest.mark.parametrize("options", [{"clamp": 10.0}, {"activation": "swiglu_oai"}], ids=str)
def test_clamp_and_bias_are_not_lost(device, mode, options):
    """DeepSeek-V4's activation, and gpt-oss's, which clamps at 7 unasked."""
    problem = Problem(device, mode, experts=4, intermediate=256, options=options, biases=True)
    problem.pack.w2_bias.fill_(1)
    batches = scaled_batches(problem, 8)
    for t in batches:
        t.topk_weights[:, 0], t.topk_weights[:, 1] = 0.7, 0.1
        t.hidden_states[3] = 0
    problem.pack.w13_bias.zero_()  # Then a token of zeros gets the down bias alone.
    ((clamped, _),) = problem.run_checked(batches)
    assert same_bits(clamped[3], torch.full_like(clamped[3], 0.8))
    free = problem.layer(clamp=1e4)(batches[0])
    assert clamped.float().norm() < 0.8 * free.float().norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("kept", "dropped"), [("w13_bias", "w2_bias"), ("w2_bias", "w13_bias")])
def test_either_bias_alone(device, weight_format, kept, dropped, dtype):
    problem = Problem(device, weight_format, biases=True)
    bias = getattr(problem.pack, kept).to(dtype)
    problem.pack = replace(problem.pack, **{kept: bias, dropped: None})
    problem.run_checked(problem.batches())


@pytest.mark.parametrize("on_input", [False, True])
def test_an_unrouted_slot_brings_no_bias(device, weight_format, on_input):
    options = {"apply_weight_on_input": on_input}
    problem = Problem(device, weight_format, options=options, biases=True)
    batches = problem.batches()
    for t in batches:
        t.topk_ids.view(-1)[::3] = -1
        t.topk_ids[4] = -1
        t.topk_weights[t.topk_ids < 0] = float("nan")
        t.topk_weights[7] *= -1
    _, outputs = problem.run_checked(problem.batches(), batches)
    assert all(not y[4].any() for y in outputs)


def test_each_slot_of_a_repeated_id_weights_its_own_input(device, weight_format):
    problem = Problem(device, weight_format, top_k=4, options={"apply_weight_on_input": True})
    problem.run_checked([problem.batch(16, [[3, 3, 3, 3], [1, 5, 1, 5]] * 8) for _ in range(2)])


@pytest.mark.parametrize("intermediate", [32, 96, 160, 256, 416])
def test_no_gate_with_partial_blocks(device, kernel_mode, intermediate):
    options = {"activation": "relu2"}
    problem = Problem(device, kernel_mode, intermediate=intermediate, options=options, biases=True)
    problem.run_checked(problem.batches([16, 7]))
