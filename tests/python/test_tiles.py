"""Every tile width, experts split over tiles, and several waves of tiles."""

import pytest
import torch

from layer_modes import FOUR_BIT
from layer_problem import Problem, rows, same_bits


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {}),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"activation": "swiglu_oai"}, marks=pytest.mark.gpu),
        pytest.param(
            "cuda", {"activation": "relu2", "apply_weight_on_input": True}, marks=pytest.mark.gpu
        ),
    ],
    ids=["cpu", "cuda", "cuda-swiglu_oai-biases", "cuda-relu2-on_input-biases"],
)
def test_every_count_of_tokens_for_an_expert(device, kernel_mode, options):
    counts = range(1, 401) if device == "cuda" else [1, 7, 8, 9, 63, 64, 65, 191, 192, 193, 400]
    sizes = {"hidden": 288, "intermediate": 224, "capacity": 400}
    problem = Problem(device, kernel_mode, 1, 2, 1, **sizes, options=options, biases=bool(options))
    t = problem.batch(400, torch.ones(400, 1, dtype=torch.int32))
    layer = problem.layer(batch_invariant=True)
    full = layer(t)
    layer.check()
    problem.assert_accurate([t], [full])

    # Each call takes other tokens than the last, so that results left in the buffers cannot pass.
    windows = [slice(0, n) if n % 2 else slice(400 - n, 400) for n in counts]
    differs = torch.stack([(layer(rows(t, at)) != full[at]).any() for at in windows])
    layer.check()
    assert [n for n, wrong in zip(counts, differs.tolist(), strict=True) if wrong] == []


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 4])
def test_all_tile_widths_in_one_call(kernel_mode, ranks):
    counts = torch.arange(64) * 6 + torch.arange(64) % 5
    ids = torch.arange(64).repeat_interleave(counts)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0)), None]
    problem = Problem("cuda", kernel_mode, ranks, 64, 1, 1024, 384, capacity=len(ids))
    problem.run_checked([problem.batch(len(part), part) for part in ids.chunk(ranks)])


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [[6000], [4096, 1500], [2048, 0, 1999, 1, 777, 2048, 64, 1300]])
def test_tens_of_thousands_of_routes(weight_format, counts):
    problem = Problem("cuda", weight_format, len(counts), 32, 8, 2048, 768, capacity=max(counts))
    batches = problem.batches(counts)
    first, _, again = problem.run(batches, problem.batches(counts[::-1]), batches)
    problem.assert_accurate(batches, first)
    assert all(map(same_bits, first, again))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", FOUR_BIT)
def test_several_waves_of_four_bit_tiles(mode):
    problem = Problem("cuda", mode, 4, 16, 4, 2048, 768, capacity=2048, biases=True)
    problem.run_on_one_and_four_ranks(problem.batches([1200, 0, 777, 1]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("experts", "tokens", "steps"),
    [(8, 12, 19), (8, 12, 20), (8, 12, 21), (8, 300, 8), (8, 300, 9), (4096, 300, 7)],
)
def test_four_bit_tiles_about_as_long_as_the_ring(experts, tokens, steps):
    """A stage holds two steps of 64 channels. Wide blocks and many experts leave fewer stages."""
    sizes = (64 * steps, 64 * steps if experts == 8 else 64)
    problem = Problem("cuda", "nvfp4", 1, experts, 1, *sizes, capacity=tokens)
    problem.run_checked([problem.batch(tokens, torch.arange(tokens)[:, None] % 2)])


@pytest.mark.gpu
def test_most_tokens_a_rank_can_bring(weight_format):
    problem = Problem("cuda", weight_format, hidden=128, intermediate=384, capacity=131072)
    problem.run_checked(problem.batches([131072, 3]))


def test_many_calls_with_changing_counts(device, weight_format):
    problem = Problem(device, weight_format, ranks=4, hidden=128, intermediate=64, capacity=48)
    t = problem.batch(48)
    ((full,),) = problem.run_checked([t])
    random = torch.Generator().manual_seed(0)
    bounds = torch.randint(49, (100, 4, 2), generator=random).sort().values.tolist()
    windows = [[slice(*pair) for pair in call] for call in bounds]
    outputs = problem.run(*([rows(t, at) for at in call] for call in windows))
    expected = torch.cat([full[at] for call in windows for at in call])
    assert same_bits(torch.cat([y for ys in outputs for y in ys]), expected)
