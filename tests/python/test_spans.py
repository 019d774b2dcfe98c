"""MXFP4 with FP8 activations, where 512 channels of a wide token share a scale."""

from dataclasses import replace

import pytest
import torch

from either_path import PathProblem, each_path
from layer_problem import Problem, same_bits

MODE = "mxfp4+fp8"
# Large calls have a kernel of their own on Hopper, from 96 routes an expert on.
LARGE = {"cpu": 20, "cuda": 500}


@pytest.mark.parametrize("hidden", [4064, 4096, 4256, 5504])
def test_calls_of_any_size_round_alike(device, hidden):
    problem = Problem(device, MODE, 1, 4, 2, hidden, 64, LARGE[device], biases=True)
    short = [[problem.batch(tokens)] for tokens in (1, 3, 8, 8)]
    problem.run_checked(*short)
    problem.run_checked([problem.batch(17)])
    large = [problem.batch(LARGE[device])]
    (first,), (again,) = problem.run_checked(large, large)
    assert same_bits(first, again)


@pytest.mark.gpu
@pytest.mark.parametrize("outlier", [1e2, 3e3, 1e4])
def test_outliers_keep_the_bounds(outlier):
    problem = Problem("cuda", MODE, 1, 2, 1, 7168, 512, 600)
    t = problem.batch(600)
    channels = (problem.uniform(600) * 7168).long()
    t.hidden_states[torch.arange(600), channels] = (outlier * (1 + problem.uniform(600))).bfloat16()
    problem.run_checked([t])


def test_rows_whose_scales_lie_far_apart(device):
    """Such a row is scaled in every step, and with it the rest of its slab."""
    problem = Problem(device, MODE, 1, 2, 2, 4224, 256, LARGE[device])
    scales = {}
    for name, row in (("w13_scale", 70), ("w2_scale", 300)):
        scale = getattr(problem.pack, name).view(torch.uint8).clone()
        scale[1, row, :4] -= 20
        scales[name] = scale
    problem.pack = replace(problem.pack, **scales)
    problem.run_checked(problem.batches())


def test_ranks_of_different_loads_agree_on_the_scales(device):
    problem = Problem(device, MODE, 4, 4, 2, 4608, 32, 4 * LARGE[device])
    problem.run_checked(problem.batches([4 * LARGE[device], 0, 30, 2]))
    problem.run_checked(*(problem.batches([2, 0, 1, 3]) for _ in range(3)))


@each_path
def test_batch_invariance_keeps_a_scale_for_128_channels(device, path):
    problem = PathProblem(device, MODE, 1, 2, 2, 4096, 32, LARGE[device], path=path)
    problem.options["batch_invariant"] = True
    problem.run_checked(problem.batches())
