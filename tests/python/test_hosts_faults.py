"""Across hosts: silent ranks, ranks out of step, masks, and changes of weights and of the group."""

import threading
from dataclasses import replace

import pytest
import torch

from either_path import PathProblem, without_experts
from layer_problem import same_bits
from moe_ep import (
    BootstrapConfig,
    FleetAlgoKnobFaultTolerance,
    MoEEpConfigError,
    MoEEpRoutingError,
    MoEEpTransportError,
    create_fleet,
    run_ranks,
)
from recorded import failure_of
from several_hosts import needs_nixl, run_on_hosts

pytestmark = needs_nixl
MASKING = (FleetAlgoKnobFaultTolerance(timeout_ms=500),)


def small(device, **fields):
    return PathProblem(device, **{"ranks": 4, "hidden": 128, "intermediate": 64} | fields)


@pytest.mark.parametrize(("hosts", "silent"), [("abab", 3), ("aaab", 2), ("aaab", 3)])
def test_every_rank_names_the_silent_one(device, hosts, silent):
    problem = small(device)
    batches, barrier = problem.batches(), threading.Barrier(4, timeout=60)

    def work(bootstrap):
        layer, t = problem.layer(bootstrap, timeout_s=0.5), batches[bootstrap.rank]
        barrier.wait()
        layer.warmup(t)
        if bootstrap.rank != silent:
            y = failure_of(layer, t, MoEEpTransportError, f"TIMEOUT: rank {silent} did not send")
            assert y is None or y.isnan().all()
        barrier.wait()
        layer.resynchronize()
        y = layer(t)
        layer.check()
        return y, layer

    problem.assert_accurate(batches, [y for y, _ in run_on_hosts(work, hosts, device)])


@pytest.mark.parametrize("knobs", [(), (FleetAlgoKnobFaultTolerance(),)], ids=["plain", "masks"])
def test_ranks_that_call_different_layers_all_raise(device, knobs):
    problems = [small(device, seed=seed, knobs=knobs) for seed in (1, 2)]
    batches = problems[0].batches([8, 0, 3, 5])

    def work(bootstrap):
        layers, t = [problem.layer(bootstrap) for problem in problems], batches[bootstrap.rank]
        for odd_ranks in ([1], [2, 3]):
            own = layers[bootstrap.rank in odd_ranks]
            y = failure_of(own, t, MoEEpTransportError, "MISMATCH.*(different layers|resynch)")
            assert y is None or y.isnan().all()
            own.resynchronize()
        outputs = [layer(t) for layer in layers]
        layers[1].check()
        return outputs, layers

    results = run_on_hosts(work, "aabb", device)
    for index, problem in enumerate(problems):
        problem.assert_accurate(batches, [outputs[index] for outputs, _ in results])


def test_a_rank_that_skipped_a_call_before_an_update_is_found(device):
    problem = small(device, ranks=2)
    batches = problem.batches()

    def work(bootstrap):
        layer, t = problem.layer(bootstrap), batches[bootstrap.rank]
        if bootstrap.rank == 1:
            with pytest.raises(MoEEpConfigError, match="float32"):
                layer(replace(t, hidden_states=t.hidden_states.float()))
            layer.update_weights(problem.shard(1))
        failure_of(layer, t, MoEEpTransportError, "MISMATCH.*different steps")
        return layer

    run_on_hosts(work, "ab", device)


def test_resynchronize_ends_the_calls_of_other_hosts_at_once():
    problem = small("cpu")
    batches = problem.batches()

    def work(bootstrap):
        layer, t = problem.layer(bootstrap), batches[bootstrap.rank]
        if bootstrap.rank != 3:
            failure_of(layer, t, MoEEpTransportError, "has called resynchronize")
        layer.resynchronize()
        return layer(t)

    problem.assert_accurate(batches, run_on_hosts(work, "aaab", "cpu"))


@pytest.mark.gpu
def test_replays_that_overlap_raise_at_once():
    problem = small("cuda", ranks=2)
    batches, barrier = problem.batches(), threading.Barrier(2, timeout=60)
    graphs, streams = [torch.cuda.CUDAGraph() for _ in "ab"], [torch.cuda.Stream() for _ in "ab"]

    def work(bootstrap):
        layer, t = problem.layer(bootstrap, max_sms=4), batches[bootstrap.rank]
        layer.warmup(t)
        barrier.wait()
        if (
            bootstrap.rank == 0
        ):  # Its first replay is still waiting for rank 1 as the second begins.
            outputs, own = [], torch.cuda.current_stream()
            for graph in graphs:
                with torch.cuda.graph(graph, stream=own, capture_error_mode="thread_local"):
                    outputs.append(layer(t))
            for graph, stream in zip(graphs, streams, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
            torch.cuda.synchronize()
            assert torch.cat(outputs).isnan().all()
            with pytest.raises(MoEEpTransportError, match="while another call was running"):
                layer.check()
        barrier.wait()
        layer.resynchronize()
        y = layer(t)
        layer.check()
        return y, layer

    problem.assert_accurate(batches, [y for y, _ in run_on_hosts(work, "ab", "cuda")])


def test_a_bad_id_spoils_only_its_token(device):
    problem = small(device, ranks=2)
    batches = problem.batches()
    bad = replace(batches[0], topk_ids=batches[0].topk_ids.clone())
    bad.topk_ids[3, 1] = 99

    def work(bootstrap):
        layer, t = problem.layer(bootstrap), batches[bootstrap.rank]
        expected = layer(t)
        if bootstrap.rank == 1:
            assert same_bits(layer(t), expected)
            layer.check()
            return None, expected, layer
        return failure_of(layer, bad, MoEEpRoutingError, "99"), expected, layer

    (y, expected, _), _ = run_on_hosts(work, "ab", device)
    if y is not None:
        assert y[3].isnan().all()
        assert same_bits(torch.cat([y[:3], y[4:]]), torch.cat([expected[:3], expected[4:]]))


@pytest.mark.parametrize(("silent", "invariant"), [([2], False), ([1], True), ([2, 3], False)])
def test_silent_ranks_and_hosts_are_left_out_until_readmitted(device, silent, invariant):
    problem = small(device, knobs=MASKING, options={"batch_invariant": invariant})
    calls, barrier = [problem.batches() for _ in range(4)], threading.Barrier(4, timeout=60)
    alive = [int(rank not in silent) for rank in range(4)]

    def work(bootstrap):
        rank, layer = bootstrap.rank, problem.layer(bootstrap)
        barrier.wait()
        outputs = {0: layer(calls[0][rank])}
        assert not layer.query_fault()
        if rank not in silent:
            layer(calls[1][rank])
            assert layer.query_fault()
            outputs[2] = layer(calls[2][rank])
            assert layer.query_active_mask().tolist() == alive
        barrier.wait()
        layer.clear_faults(readmit=True)
        outputs[3] = layer(calls[3][rank])
        assert layer.query_active_mask().tolist() == [1] * 4
        return outputs, layer

    lost = [expert for expert in range(8) if expert // 2 in silent]
    for rank, (outputs, _) in enumerate(run_on_hosts(work, "aabb", device)):
        served = [without_experts(calls[s][rank], lost * (s == 2)) for s in outputs]
        problem.assert_accurate(served, outputs.values())


def test_replicas_on_other_hosts_serve_and_take_over(device):
    knobs = (FleetAlgoKnobFaultTolerance(),)
    problem = small(device, knobs=knobs, options={"spare_slots": 1})
    placement = [[7, 0, 1], [2, 3, 6], [4, 5, 0], [6, 7, -1]]
    batches, barrier = problem.batches(), threading.Barrier(4, timeout=60)
    packs = [problem.experts_of([e for e in row if e >= 0]) for row in placement]

    def work(bootstrap):
        rank, layer = bootstrap.rank, problem.layer(bootstrap)
        layer.set_placement(placement)
        layer.update_weights(packs[rank], slots=range(len(packs[rank].w13)))
        barrier.wait()
        outputs, load = [layer(batches[rank])], layer.expert_load()
        if rank != 3:
            layer.set_active_mask([1, 1, 1, 0])
            outputs.append(layer(batches[rank]))
            layer.check()
        return outputs, load, layer

    results = run_on_hosts(work, "aabb", device)
    for t, (outputs, *_) in zip(batches, results, strict=True):
        problem.assert_accurate([t] * len(outputs), outputs)
    routes = torch.cat([t.topk_ids for t in batches]).flatten().bincount(minlength=8)
    assert sum(torch.as_tensor(load).cpu() for _, load, _ in results).tolist() == routes.tolist()


def test_a_group_shrinks_to_one_host_and_grows_again(device):
    problem = small(device, experts=12)
    batches = problem.batches()
    layers = run_on_hosts(problem.layer, "aabb", device)

    def work(bootstrap):
        rank = bootstrap.rank
        if rank < len(layers):
            layer = layers[rank]
            slots = layer.update_topology(bootstrap)
            if slots:
                own = layer.placement[rank, slots].tolist()
                layer.update_weights(problem.experts_of(own), slots=slots)
        else:
            layer = problem.layer(bootstrap)
        y = layer(batches[rank])
        layer.check()
        return y, layer

    for hosts in ("aa", "aac"):
        del layers[2:]
        outputs, layers = map(list, zip(*run_on_hosts(work, hosts, device), strict=True))
        assert layers[0].describe()["hosts"] == len(set(hosts))
        problem.assert_accurate(batches[: len(hosts)], outputs)


def test_what_cannot_cross_hosts_is_refused_by_name():
    problem = small("cpu", ranks=2)

    def work(bootstrap):
        with pytest.raises(MoEEpConfigError, match=r"host a and rank 1 on host b.*NvepConfig"):
            create_fleet(bootstrap, problem.fleet(), (), "peer")

    run_on_hosts(work, "ab", "cpu")
    with pytest.raises(MoEEpConfigError, match="host is ''"):
        BootstrapConfig(1, 0, host="")


def test_the_variable_names_the_host_unless_the_bootstrap_does(monkeypatch):
    monkeypatch.setenv("MOE_EP_HOST", "rack 1")
    problem = small("cpu")

    def work(bootstrap):
        host = [None, None, "rack 1", "rack 2"][bootstrap.rank]
        facts = problem.layer(replace(bootstrap, host=host)).describe()
        return facts["hosts"], facts["network"]

    network = "NIXL over TCP on lo, as all ranks are on one machine."
    assert run_ranks(work, 4) == [(2, network)] * 4


def test_rebalance_moves_experts_between_hosts(device):
    sizes = {"experts": 24, "top_k": 4, "options": {"spare_slots": 1, "batch_invariant": True}}
    problem = small(device, **sizes)
    batches, load = problem.batches(), torch.tensor([900] * 12 + [10] * 12)

    def work(bootstrap):
        layer, t = problem.layer(bootstrap), batches[bootstrap.rank]
        before = layer(t)
        assert layer.rebalance(load)["moved"] >= 8
        assert (layer.placement[2:] % 24 < 12).sum() >= 6
        after = layer(t)
        layer.check()
        return before, after, layer

    before, after, _ = zip(*run_on_hosts(work, "aabb", device), strict=True)
    problem.assert_accurate(batches, after)
    assert all(map(same_bits, before, after))
