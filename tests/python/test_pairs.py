"""Calls large enough for Hopper's thread blocks to work in pairs. See docs/kernel.md."""

import contextlib
import threading
import time

import pytest
import torch

from either_path import PathProblem, without_experts
from layer_problem import Problem, rows, same_bits
from moe_ep import FleetAlgoKnobFaultTolerance, MoEEpTransportError, run_ranks

pytestmark = pytest.mark.gpu

SIZES = {"hidden": 1024, "intermediate": 512}
# Every kind of match: even and odd numbers of blocks, short last blocks, and several patches.
LOADS = [0, 1, 100, 129, 200, 256, 300, 384, 390, 500, 641, 0, 17 * 128 + 8, 35 * 128 - 5, 7, 3500]


@pytest.mark.parametrize(
    ("sizes", "options"),
    [((1024, 768), {}), ((512, 256), {}), ((1536, 512), {"activation": "relu2"})],
    ids=["long tiles", "tiles that fit in the ring", "no gate, and biases"],
)
def test_pairs_give_the_bits_of_lone_blocks(weight_format, sizes, options):
    ids = torch.arange(len(LOADS)).repeat_interleave(torch.tensor(LOADS))
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0)), None]
    problem = Problem(
        "cuda", weight_format, 1, 16, 1, *sizes, len(ids), options=options, biases=bool(options)
    )
    t = problem.batch(len(ids), ids)
    alone = problem.layer(max_sms=31)(t)  # An odd number of blocks cannot pair.
    problem.assert_accurate([t], [alone])
    for layer in (problem.layer(), problem.layer(max_sms=16)):
        for at in (slice(None), slice(3000, None), slice(0, 7001)):
            assert same_bits(layer(rows(t, at)), alone[at])
        layer.check()


def test_many_calls_with_uneven_loads(weight_format):
    """Light and heavy experts take turns, which must leave pairs in step."""
    problem = Problem("cuda", weight_format, 1, 32, 2, **SIZES, capacity=8000)
    t = problem.batch(8000, (32 * problem.uniform(8000, 2) ** 6).int())
    alone, layer = problem.layer(max_sms=31)(t), problem.layer()
    problem.assert_accurate([t], [alone])
    windows = [slice(8000 - n, None) if n % 2 else slice(n) for n in range(3100, 8000, 7)]
    assert not torch.stack([(layer(rows(t, at)) != alone[at]).any() for at in windows]).any()
    layer.check()


@pytest.mark.parametrize("ranks", [4, 8])
def test_paired_and_lone_ranks_share_a_gpu_in_any_order(weight_format, ranks):
    options = {"timeout_s": 2}
    problem = Problem(
        "cuda", weight_format, ranks, 2 * ranks, **SIZES, capacity=600, options=options
    )
    # Only a rank with many tokens of its own pairs.
    calls = [problem.batches([3 + 597 * (r == big) for r in range(ranks)]) for big in range(ranks)]
    calls.append(problem.batches([3 + 597 * (r % 2) for r in range(ranks)]))
    barrier = threading.Barrier(ranks, timeout=10)

    def work(bootstrap):
        layer, outputs = problem.layer(bootstrap), []
        for batches in calls:
            barrier.wait()
            time.sleep(0.003 * bootstrap.rank)
            outputs.append(layer(batches[bootstrap.rank]))
            layer.check()
        return outputs

    for rank, outputs in enumerate(run_ranks(work, ranks, "cuda")):
        problem.assert_accurate([batches[rank] for batches in calls], outputs)


def test_pairs_leave_out_a_silent_rank(weight_format):
    knobs = (FleetAlgoKnobFaultTolerance(timeout_ms=300),)
    problem = PathProblem("cuda", weight_format, **SIZES, capacity=2000, knobs=knobs)
    t = problem.batch(2000)

    def work(bootstrap):
        layer = problem.layer(bootstrap)
        outputs = [layer(t) for _ in range(3 if bootstrap.rank == 0 else 1)]
        layer.check()
        return outputs, layer

    (outputs, _), _ = run_ranks(work, 2, "cuda")
    problem.assert_accurate([t, *[without_experts(t, range(4, 8))] * 2], outputs)


def test_pairs_end_whenever_a_late_rank_comes(weight_format):
    """Near the deadline, one block of a pair may hear the peer and the other not."""
    problem, timeout_s = Problem("cuda", weight_format, **SIZES, capacity=2000), 0.02
    t, barrier = problem.batch(2000), threading.Barrier(2, timeout=10)
    expected = problem.layer(batch_invariant=True)(t)

    def work(bootstrap):
        outputs = []
        for late_s in [*(timeout_s + step * 2e-5 for step in range(-10, 11)), 10 * timeout_s]:
            layer = problem.layer(bootstrap, timeout_s=timeout_s)
            barrier.wait()
            time.sleep(late_s * bootstrap.rank)
            outputs.append(layer(t))
            with contextlib.suppress(MoEEpTransportError):
                layer.check()
            barrier.wait()
            layer.destroy()
        return outputs

    for outputs in run_ranks(work, 2, "cuda"):
        assert all((y.eq(expected) | y.isnan()).all() for y in outputs)
        assert outputs[-1].isnan().all()
