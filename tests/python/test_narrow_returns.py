"""`combine_dtype="fp8"`, with which results return in half the bytes."""

from dataclasses import replace

import pytest
import torch

from either_path import PathProblem
from layer_oracle import references, round_to_fp8
from layer_problem import Problem, joined, same_bits
from moe_ep import BootstrapConfig, FleetAlgoKnobFaultTolerance, MoEEpConfigError, MoEEpLayer

FP8 = {"combine_dtype": "fp8"}
BOUND = {"bf16": 4e-2, "fp8": 8e-2}


def sum_of_rounded_rows(problem, t):
    """From the rows that a layer returns in bf16, each alone."""
    layer = problem.layer(combine_dtype="bf16", batch_invariant=True)
    total = 0
    for k in range(problem.top_k):
        alone = torch.zeros_like(t.topk_weights)
        alone[:, k] = 1
        row = layer(replace(t, topk_weights=alone))
        total = total + round_to_fp8(row) * t.topk_weights[:, k, None]
    return total


def assert_rounded_once_more(problem, t, y):
    expected = sum_of_rounded_rows(problem, t)
    assert ((y - expected).norm(dim=1) <= 2**-8 * expected.norm(dim=1)).all()


@pytest.mark.parametrize(("hidden", "tokens"), [(32, 1), (416, 70), (512, 420)])
def test_each_row_is_rounded_to_blocks_of_fp8(device, kernel_mode, hidden, tokens):
    problem = Problem(device, kernel_mode, 1, 4, 2, hidden, 128, tokens, options=FP8, biases=True)
    t = problem.batch(tokens)
    t.topk_ids[1::3, 1] = -1
    assert_rounded_once_more(problem, t, problem.layer()(t))


@pytest.mark.parametrize("masks", [False, True])
def test_ranks_give_a_lone_ranks_bits_within_the_stated_error(device, weight_format, masks):
    knobs = (FleetAlgoKnobFaultTolerance(masks),)
    problem = PathProblem(device, weight_format, 4, 8, 4, 288, 160, 600, options=FP8, knobs=knobs)
    batches = problem.batches([300, 0, 1, 40])
    t, y = joined(batches), torch.cat(problem.run(batches)[0])
    assert same_bits(y, problem.layer()(t))
    activations = problem.mode.activation_format
    exact, _ = references(
        problem.pack, t.hidden_states, t.topk_ids, t.topk_weights, activation_format=activations
    )
    assert (y - exact).norm() <= BOUND[activations] * exact.norm()


def test_transposed_weights_in_place(device):
    problem = Problem(device, "bf16", 1, 4, 2, 288, 160, 300, options=FP8)
    t, pack = problem.batch(300), problem.pack
    pack = replace(pack, w13=pack.w13.mT.contiguous().mT, w2=pack.w2.mT.contiguous().mT)
    backend = replace(problem.backend(), weights_in_place=True)
    layer = MoEEpLayer(BootstrapConfig(1, 0), problem.fleet(), pack, backend=backend)
    assert_rounded_once_more(problem, t, layer(t, weights=pack))


def test_a_token_of_nan_reaches_no_other(device):
    problem = Problem(device, ranks=1, options=FP8)
    layer, t = problem.layer(), problem.batch(9)
    t.topk_ids[:, 0] = -1
    clean = layer(t)
    t.hidden_states[4] = torch.nan
    y, others = layer(t), torch.arange(9) != 4
    assert y[4].isnan().all()
    assert same_bits(y[others], clean[others])


def test_the_returned_rows_take_half_the_memory():
    problem = Problem("cpu", ranks=1, top_k=8, hidden=4096, intermediate=32, capacity=8192)
    wide, narrow = (problem.layer(**each).describe()["workspace_bytes"] for each in ({}, FP8))
    assert narrow < 0.6 * wide


def test_another_dtype_is_refused():
    with pytest.raises(MoEEpConfigError, match=r'combine_dtype is "nvfp4".*"bf16" or "fp8"'):
        Problem("cpu", ranks=1).layer(combine_dtype="nvfp4")
