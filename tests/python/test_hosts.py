"""The mega path on ranks of several hosts. On a GPU, `run_calls` replays a graph."""

import random
from dataclasses import replace

import pytest
import torch

from either_path import PathProblem
from layer_problem import Problem, same_bits
from moe_ep import (
    FleetAlgoKnobFaultTolerance,
    MegaConfig,
    MoEEpConfigError,
    MoEEpLayer,
    Nvfp4CutedslMegaMoeConfig,
)
from moe_ep.bench.timeline import trace_call
from several_hosts import flat, needs_nixl, run_calls, run_on_hosts

pytestmark = needs_nixl


@pytest.mark.parametrize("mode_name", ["bf16", "fp8_block", "mxfp4"])
@pytest.mark.parametrize("hosts", ["aabb", "abcd", "aaba"])
def test_hosts_match_the_reference(device, hosts, mode_name):
    problem = Problem(device, mode_name, ranks=4, top_k=3, capacity=40)
    calls = [problem.batches([40, 0, 7, 1]) for _ in range(4)]
    calls[1][0].topk_ids[:] = 5  # One host gets every route, and the others none.
    calls[2][0].topk_ids[::2, 1:] = -1
    calls[2][2].topk_ids[:] = -1
    problem.assert_accurate(flat(calls), flat(run_calls(problem, hosts, calls)))


@pytest.mark.parametrize(
    ("hosts", "mode_name", "invariant", "counts"),
    [
        ("aabb", "fp8_block", True, [2100, 3, 1100, 0]),
        ("abab", "bf16", False, [1300, 2100, 1700, 2000]),
        ("abaa", "bf16", False, [2100, 3, 1100, 0]),
        # These two have more chunks than boxes, with rounds of own routes and without.
        ("abcd", "bf16", True, [12400, 2000, 1300, 0]),
        ("abcde", "fp8_block", False, [2100, 3, 1700, 0, 2000]),
    ],
)
def test_large_calls_go_in_rounds(device, hosts, mode_name, invariant, counts):
    """Each rank cuts its call in another way."""
    ranks = len(hosts)
    problem = Problem(device, mode_name, ranks, ranks, top_k=2, hidden=128, capacity=max(counts))
    calls = [problem.batches(counts) for _ in range(2)]
    outputs = flat(run_calls(problem, hosts, calls, batch_invariant=invariant))
    problem.assert_accurate(flat(calls), outputs)
    if invariant:
        alone = flat(run_calls(problem, "aaaa", calls, batch_invariant=True))
        assert same_bits(torch.cat(outputs), torch.cat(alone))


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("hosts", ["abab", "aaba"])
def test_calls_of_any_sizes_follow_each_other(device, hosts, masks):
    knobs = (FleetAlgoKnobFaultTolerance(timeout_ms=20_000),) * masks
    sizes = {"experts": 4, "hidden": 64, "intermediate": 32, "capacity": 2100}
    problem, draw = PathProblem(device, ranks=4, knobs=knobs, **sizes), random.Random(0).choices
    calls = [problem.batches(draw([0, 5, 750, 1250, 1650, 2100], k=4)) for _ in range(6)]
    outputs = [[torch.empty_like(t.hidden_states) for t in call] for call in calls]

    def work(bootstrap):
        layer = problem.layer(bootstrap)
        for batches, results in zip(calls, outputs, strict=True):
            results[bootstrap.rank].copy_(layer(batches[bootstrap.rank]))
        layer.check()
        return layer

    run_on_hosts(work, hosts, device)
    problem.assert_accurate(flat(calls), flat(outputs))


@pytest.mark.parametrize(
    ("hosts", "mode_name", "options"),
    [
        ("aabb", "bf16", {}),
        ("abcd", "fp8_block", {}),
        ("aaab", "mxfp4+fp8", {}),
        ("abab", "fp8_block", {"apply_weight_on_input": True}),
    ],
)
def test_batch_invariant_bits_equal_those_of_one_host(device, hosts, mode_name, options):
    options = options | {"batch_invariant": True}
    problem = Problem(device, mode_name, ranks=4, top_k=4, hidden=2176, options=options)
    calls = [problem.batches([16, 0, 9, 1]) for _ in range(2)]
    x = calls[0][0].hidden_states
    x[0, :128], x[1], x[2] = 0, x[1] * 1e-20, x[2] * 1e4
    calls[1][0].topk_ids[::2, 1] = -1
    expected = flat(run_calls(problem, "aaaa", calls))
    assert same_bits(torch.cat(flat(run_calls(problem, hosts, calls))), torch.cat(expected))


def test_spans_are_rounded_once(device):
    problem = Problem(device, "mxfp4+fp8", ranks=2, experts=2, hidden=4352, intermediate=32)
    calls = [problem.batches([16, 3])]
    across, alone = (flat(run_calls(problem, hosts, calls)) for hosts in ("ab", "aa"))
    problem.assert_accurate(flat(calls), across)
    problem.assert_accurate(flat(calls), alone)


def test_transfers_of_many_slices_arrive_whole(device):
    problem = Problem(device, experts=4, top_k=4, hidden=4096, intermediate=32, capacity=700)
    calls = [problem.batches([700, 256])]  # 11 MiB of results, and exactly two slices.
    across, alone = (flat(run_calls(problem, h, calls, batch_invariant=True)) for h in ("ab", "aa"))
    assert same_bits(torch.cat(across), torch.cat(alone))


def test_uneven_shares_tuning_and_tracing():
    problem = PathProblem("cpu", ranks=3, experts=7, hidden=128, intermediate=64)
    batches = problem.batches([16, 0, 5])
    packs = [problem.experts_of(share) for share in ([0, 1, 2], [3, 4], [5, 6])]

    def work(bootstrap):
        layer, t = (
            problem.layer(bootstrap, packs[bootstrap.rank], knobs="auto"),
            batches[bootstrap.rank],
        )
        layer(t)
        y, _ = trace_call(layer, t, lambda: None)
        layer.check()
        return y, layer

    problem.assert_accurate(batches, [y for y, _ in run_on_hosts(work, "aba", "cpu")])


def test_results_in_fp8_keep_their_bound_but_are_not_batch_invariant(device):
    problem = Problem(device, "fp8_block", ranks=4)
    calls = [problem.batches()]
    across, alone = (
        torch.cat(flat(run_calls(problem, hosts, calls, combine_dtype="fp8"))).float()
        for hosts in ("aabb", "aaaa")
    )
    assert (across - alone).norm() < 2**-8 * alone.norm()
    with pytest.raises(MoEEpConfigError, match=r"batch_invariant.*different hosts"):
        run_calls(problem, "aabb", calls, combine_dtype="fp8", batch_invariant=True)


def test_weights_in_place(device):
    problem = Problem(device, "fp8_block", ranks=4)
    batches, backend = problem.batches(), replace(problem.backend(), weights_in_place=True)

    def work(bootstrap):
        weights = problem.shard(bootstrap.rank)
        layer = MoEEpLayer(bootstrap, problem.fleet(), weights, backend=backend)
        y = layer(batches[bootstrap.rank], weights=weights)
        layer.check()
        return y, layer

    problem.assert_accurate(batches, [y for y, _ in run_on_hosts(work, "aabb", device)])


def test_an_emulation_rounds_as_on_one_host_but_takes_no_codes(device):
    problem = Problem(device, ranks=4)
    batches, kernel = problem.batches(), Nvfp4CutedslMegaMoeConfig(128, 2)

    def outputs(hosts, **options):
        def work(bootstrap):
            weights, backend = problem.shard(bootstrap.rank), MegaConfig(kernel, **options)
            layer = MoEEpLayer(bootstrap, problem.fleet(), weights, backend=backend)
            return layer(batches[bootstrap.rank]), layer

        return torch.cat([y for y, _ in run_on_hosts(work, hosts, device)]).float()

    alone = outputs("aaaa")
    assert (outputs("aabb") - alone).norm() < 2**-8 * alone.norm()
    with pytest.raises(MoEEpConfigError, match=r"quantize_input is False.*different hosts"):
        outputs("aabb", quantize_input=False)
