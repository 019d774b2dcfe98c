"""Calls of up to 16 routes on each of up to 8 ranks, for which Hopper has a shorter way."""

import threading
from dataclasses import replace

import pytest
import torch

from layer_problem import Problem, same_bits
from moe_ep import MoEEpLayer, MoEEpTransportError, run_ranks
from recorded import assert_bad_id_is_raised, failure_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("ranks", "hidden", "intermediate"), [(2, 32, 32), (3, 288, 160)])
def test_short_calls_between_long_and_mixed_ones(kernel_mode, ranks, hidden, intermediate):
    problem = Problem("cuda", kernel_mode, ranks, 12, 4, hidden, intermediate, 40, biases=True)
    counts = [(1, 1, 1), (4, 0, 2), (40, 9, 5), (0, 0, 0), (1, 2, 0), (1, 40, 0), (5, 4, 4)]
    calls = [problem.batches(each[:ranks]) for each in counts]
    outputs = problem.run_checked(*calls, *calls)
    for first, again in zip(outputs, outputs[len(calls) :], strict=False):
        assert all(map(same_bits, first, again))


@pytest.mark.parametrize("max_sms", [None, 1, 5])
@pytest.mark.parametrize("top_k", [1, 6, 16])
def test_any_routing_of_eight_ranks_on_any_number_of_sms(weight_format, top_k, max_sms):
    shape = (min(8, 16 // top_k), top_k)
    problem = Problem("cuda", weight_format, 8, 32, top_k, options={"max_sms": max_sms})

    def call(ids_of):
        return [problem.batch(shape[0], ids_of(rank)) for rank in range(8)]

    few = torch.arange(shape[0] * top_k).view(shape) < 4
    problem.run_checked(
        call(lambda _: None),
        call(lambda _: torch.where(few, 31, -1)),  # The most that one rank computes,
        call(lambda _: torch.full(shape, 31)),  # and more.
        call(lambda rank: torch.full(shape, 4 * rank)),
        call(lambda _: torch.full(shape, -1)),
        call(lambda _: (problem.uniform(*shape) * 33).long() - 1),
    )


@pytest.mark.parametrize("memory", ["", "host"])
def test_wide_tokens_in_many_calls(monkeypatch, weight_format, memory):
    monkeypatch.setenv("MOE_EP_MEMORY", memory)
    problem = Problem("cuda", weight_format, 4, 16, 8, 7168, 256, capacity=2)
    problem.run_checked(*(problem.batches([1 + i % 2, i % 3, 1, 2]) for i in range(12)))


def test_weights_in_place_give_the_bits_of_packed_ones(weight_format):
    problem = Problem("cuda", weight_format, 4, 8, 4, 288, 160, biases=True)
    batches = problem.batches([1, 0, 4, 2])

    def work(bootstrap):
        weights = problem.shard(bootstrap.rank)
        backend = replace(problem.backend(), weights_in_place=True)
        layer = MoEEpLayer(bootstrap, problem.fleet(), weights, backend=backend)
        y = layer(batches[bootstrap.rank], weights=weights)
        layer.check()
        return y

    assert all(map(same_bits, run_ranks(work, 4, "cuda"), *problem.run_checked(batches)))


@pytest.mark.parametrize("bits", [-1, 0x7FFF, -0x8000, 0])
def test_no_token_is_taken_for_one_that_has_not_come(weight_format, bits):
    problem = Problem("cuda", weight_format, 2, 4, 4)
    batches = problem.batches([2, 1])
    (clean,) = problem.run_checked(batches)
    batches[0].hidden_states[0].view(torch.int16).fill_(bits)
    (outputs,) = problem.run(batches)
    y = outputs[0][0]
    assert y.isnan().all() if batches[0].hidden_states[0, 0].isnan() else not y.any()
    assert same_bits(outputs[0][1], clean[0][1])
    assert same_bits(outputs[1], clean[1])


def test_loads_are_counted_and_a_bad_id_spoils_only_its_token():
    problem = Problem("cuda")
    batches = problem.batches([4, 4])

    def work(bootstrap):
        layer, t = problem.layer(bootstrap), batches[bootstrap.rank]
        layer(t)
        load = layer.expert_load()
        assert_bad_id_is_raised(layer, t)
        return load.cpu()

    ids = torch.cat([t.topk_ids.flatten().long() for t in batches]).cpu()
    assert torch.equal(sum(run_ranks(work, 2, "cuda")), ids.bincount(minlength=8))


def test_a_silent_rank_is_named_and_resynchronize_recovers():
    problem = Problem("cuda", ranks=3, experts=6, options={"timeout_s": 1.0})
    batches, failed = problem.batches([1, 2, 1]), threading.Barrier(3, timeout=60)

    def work(bootstrap):
        layer, t = problem.layer(bootstrap), batches[bootstrap.rank]
        layer(t)
        layer.check()
        if bootstrap.rank != 1:
            assert failure_of(layer, t, MoEEpTransportError, "TIMEOUT: rank 1").isnan().all()
        failed.wait()
        layer.resynchronize()
        outputs = [layer(t) for _ in range(3)]
        layer.check()
        return outputs

    for outputs in zip(*run_ranks(work, 3, "cuda"), strict=True):
        problem.assert_accurate(batches, outputs)
