"""Ranks that call different layers, or one layer at different steps, and their way back."""

import gc
import threading
from dataclasses import replace
from functools import partial

import pytest
import torch

from either_path import PathProblem, each_path
from layer_problem import same_bits
from moe_ep import (
    FleetAlgoKnobFaultTolerance,
    MoEEpConfigError,
    MoEEpLayer,
    MoEEpTransportError,
    SplitConfig,
    run_ranks,
)
from moe_ep.core.bootstrap_utils import find_rendezvous
from recorded import failure_of

each_masking = pytest.mark.parametrize("masks", [False, True], ids=["plain", "masks"])


def two_problems(device, path, masks=False, **sizes):
    """Like layers with different weights."""
    sizes = {"hidden": 128, "intermediate": 64, "capacity": 8} | sizes
    knobs = (FleetAlgoKnobFaultTolerance(masks),)
    return [PathProblem(device, seed=seed, path=path, knobs=knobs, **sizes) for seed in (1, 2)]


def assert_mismatch(layer, t, match):
    y = failure_of(layer, t, MoEEpTransportError, f"MISMATCH.*{match}")
    assert y is None or y.isnan().all()


def refuse_a_call(layer, t):
    with pytest.raises(MoEEpConfigError, match="float32"):
        layer(replace(t, hidden_states=t.hidden_states.float()))


def assert_all_compute(problems, batches, results):
    for index, problem in enumerate(problems):
        problem.assert_accurate(batches, [outputs[index] for outputs, _ in results])


@each_path
@each_masking
def test_ranks_that_call_different_layers_all_raise_until_they_resynchronize(device, path, masks):
    problems = two_problems(device, path, masks, ranks=4)
    batches = problems[0].batches([8, 0, 3, 5])

    def work(bootstrap):
        layers, t = [problem.layer(bootstrap) for problem in problems], batches[bootstrap.rank]
        layers[0].warmup(t)
        for odd_rank in (1, 2):
            own = layers[bootstrap.rank == odd_rank]
            assert_mismatch(own, t, "different layers")
            for layer in layers:
                with pytest.raises(MoEEpTransportError, match="resynchronize"):
                    layer(t)
            own.resynchronize()
        outputs = [layer(t) for layer in layers]
        layers[1].check()
        assert not masks or layers[0].query_active_mask().tolist() == [1] * 4
        return outputs, layers

    assert_all_compute(problems, batches, run_ranks(work, 4, device))


@each_path
def test_layers_that_connect_late_are_paired_as_they_were_built(device, path, monkeypatch):
    def only_at_a_call(config, timeout_s, last_chance=False):
        return find_rendezvous(config, timeout_s) if last_chance else None

    monkeypatch.setattr("moe_ep.core.comm.member.find_rendezvous", only_at_a_call)
    problems = two_problems(device, path)
    batches = problems[0].batches()

    def work(bootstrap):
        t, destroyed = batches[bootstrap.rank], problems[0].layer(bootstrap)
        layers = [problem.layer(bootstrap) for problem in problems]
        destroyed.destroy()
        assert_mismatch(layers[bootstrap.rank], t, "different layers")
        layers[0].resynchronize()
        outputs = [layer(t) for layer in layers]
        layers[1].check()
        return outputs, layers

    assert_all_compute(problems, batches, run_ranks(work, 2, device))


@each_path
def test_a_layers_id_is_not_reused_while_any_rank_holds_it(device, path):
    problems = two_problems(device, path)
    batches = problems[0].batches()

    def work(bootstrap):
        _keeps_the_buffers, old = problems[0].layer(bootstrap), problems[0].layer(bootstrap)
        if bootstrap.rank == 0:
            old.destroy()
        new, t = problems[1].layer(bootstrap), batches[bootstrap.rank]
        y = new(t)
        assert_mismatch(old if bootstrap.rank else new, t, "different layers")
        return y, old, new

    problems[1].assert_accurate(batches, [y for y, *_ in run_ranks(work, 2, device)])


@each_path
def test_layers_that_move_to_another_group_still_differ(device, path):
    problems = two_problems(device, path)
    batches = problems[0].batches()
    built = run_ranks(lambda bootstrap: [each.layer(bootstrap) for each in problems], 2, device)

    def work(bootstrap):
        layers = built[bootstrap.rank]
        assert [layer.update_topology(bootstrap) for layer in layers] == [[], []]
        assert_mismatch(layers[bootstrap.rank], batches[bootstrap.rank], "different layers")

    run_ranks(work, 2, device)


@each_path
@pytest.mark.parametrize("level", ["core", "python"])
def test_a_skipped_step_never_meets_the_next_steps_weights(device, path, level):
    old, new = two_problems(device, path)
    batches = old.batches()

    def work(bootstrap):
        layer, t = old.layer(bootstrap), batches[bootstrap.rank]
        if bootstrap.rank == 1:
            if level == "core":
                refuse_a_call(layer, t)
            else:
                with pytest.raises(TypeError, match="MoEEpTensors"):
                    layer(t.hidden_states)
            layer.update_weights(new.shard(1))
        assert_mismatch(layer, t, "different steps")
        layer.resynchronize()
        if bootstrap.rank == 0:
            layer.update_weights(new.shard(0))
        return [layer(t)], layer

    assert_all_compute([new], batches, run_ranks(work, 2, device))


@each_path
@pytest.mark.parametrize("uneven", ["refusals", "updates"])
def test_one_rank_may_repeat_a_refused_call_or_update_alone(device, path, uneven):
    old, new = two_problems(device, path)
    batches = old.batches()

    def work(bootstrap):
        rank, layer, t = bootstrap.rank, old.layer(bootstrap), batches[bootstrap.rank]
        if rank == 0 or uneven != "refusals":
            refuse_a_call(layer, t)
        outputs = [layer(t)]
        for _ in range(1 + rank * (uneven == "updates")):
            layer.update_weights(new.shard(rank))
        outputs.append(layer(t))
        layer.check()
        return outputs, layer

    assert_all_compute([old, new], batches, run_ranks(work, 2, device))


@each_path
@each_masking
def test_a_rank_that_resynchronizes_ends_the_calls_of_its_peers(device, path, masks):
    problems = two_problems(device, path, masks, ranks=4)
    batches = problems[0].batches()
    # Threads on a GPU wait for each other before they launch, until this has passed.
    timeout_s = {"cpu": 60.0, "cuda": 1.0}[device]

    def work(bootstrap):
        layers = [problem.layer(bootstrap, timeout_s=timeout_s) for problem in problems]
        t = batches[bootstrap.rank]
        layers[0].warmup(t)
        if bootstrap.rank == 1:
            refuse_a_call(layers[1], t)
        else:
            assert_mismatch(layers[1], t, "rank 1 has called resynchronize")
        layers[1].resynchronize()
        outputs = [layer(t) for layer in layers]
        layers[1].check()
        return outputs, layers

    assert_all_compute(problems, batches, run_ranks(work, 4, device))


@each_path
def test_resynchronize_ends_a_timeout_and_keeps_the_placement(device, path):
    problem = two_problems(device, path)[0]
    batches, failed = problem.batches(), threading.Event()
    placement = [[7, 6, 5, 4], [3, 2, 1, 0]]

    def work(bootstrap):
        layer, t = problem.layer(bootstrap, timeout_s=1.0), batches[bootstrap.rank]
        if path == "mega":
            layer.set_placement(placement)
            layer.update_weights(problem.experts_of(placement[bootstrap.rank]))
        if bootstrap.rank == 0:
            failure_of(layer, t, MoEEpTransportError, "TIMEOUT: rank 1")
            failed.set()
        assert failed.wait(60)
        layer.resynchronize()
        return [layer(t)], layer

    assert_all_compute([problem], batches, run_ranks(work, 2, device))


@each_path
def test_ranks_must_resynchronize_the_same_buffers(device, path):
    problems = [two_problems(device, path, capacity=capacity)[0] for capacity in (8, 16)]
    batches = problems[0].batches()

    def work(bootstrap):
        layers = [problem.layer(bootstrap) for problem in problems]
        with pytest.raises(MoEEpConfigError, match="share no buffers"):
            layers[bootstrap.rank].resynchronize()
        with pytest.raises(MoEEpTransportError, match="resynchronize"):
            layers[bootstrap.rank](batches[bootstrap.rank])
        for layer in layers:
            layer.resynchronize()
        return [layer(batches[bootstrap.rank]) for layer in layers], layers

    assert_all_compute(problems, batches, run_ranks(work, 2, device))


@pytest.mark.gpu
@each_path
@each_masking
def test_replays_of_different_graphs_are_caught_and_the_graphs_survive(path, masks):
    problems = two_problems("cuda", path, masks)
    batches, one_at_a_time = problems[0].batches(), threading.Lock()
    barrier = threading.Barrier(2, timeout=60)
    gc.collect()

    def work(bootstrap):
        rank, stream = bootstrap.rank, torch.cuda.current_stream()
        layers, t = [problem.layer(bootstrap) for problem in problems], batches[rank]
        expected = [layer(t) for layer in layers]
        layers[1].check()
        graphs, outputs = [torch.cuda.CUDAGraph() for _ in layers], []
        barrier.wait()
        with one_at_a_time:
            for layer, graph in zip(layers, graphs, strict=True):
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    outputs.append(layer(t))
        barrier.wait()

        def replay(index):
            barrier.wait()
            graphs[index].replay()
            barrier.wait()
            stream.synchronize()
            barrier.wait()

        replay(0)
        replay(1)
        layers[rank].raise_recorded_errors()
        replay(rank)
        with pytest.raises(MoEEpTransportError, match="different layers"):
            layers[rank].raise_recorded_errors()
        assert outputs[rank].isnan().all()
        layers[rank].resynchronize()
        replay(0)
        replay(1)
        layers[0].check()
        assert all(map(same_bits, outputs, expected))
        return expected, (layers, graphs)

    assert_all_compute(problems, batches, run_ranks(work, 2, "cuda"))


@each_path
@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"activation": "geglu"}, "activation is swiglu on rank 0; geglu on rank 1"),
        ({"clamp": 0.5}, "clamp is unset on rank 0; 0.5 on rank 1"),
        ({"weight_format": "int4"}, "weight_format is bf16 on rank 0; int4 on rank 1"),
        ({"activation_format": "fp8", "weight_format": "fp8_block"}, "activation_format is bf16"),
        ({}, "biases is false on rank 0; true on rank 1"),
    ],
)
def test_ranks_compare_their_settings(device, path, options, field):
    problem = PathProblem(device, hidden=128, path=path, biases=not options)

    def work(bootstrap):
        weights, own = problem.shard(bootstrap.rank), options if bootstrap.rank else {}
        if bootstrap.rank == 0:
            weights = replace(weights, w13_bias=None, w2_bias=None)
        with pytest.raises(MoEEpConfigError, match=field):
            problem.layer(bootstrap, weights, **own)

    run_ranks(work, 2, device)


def test_split_ranks_compare_their_kernels(device):
    problem = PathProblem(device, hidden=128, path="expert_major")

    def work(bootstrap):
        backend = problem.backend() if bootstrap.rank else SplitConfig("peer")
        weights = problem.shard(1) if bootstrap.rank else None
        with pytest.raises(MoEEpConfigError, match='the kernel is "identity" on rank 0'):
            MoEEpLayer(bootstrap, problem.fleet(), weights, backend=backend)(problem.batch(1))

    run_ranks(work, 2, device)


@each_path
def test_after_a_repeated_call_ranks_may_update_in_any_number_of_steps(device, path):
    old, new = two_problems(device, path)
    batches = old.batches()

    def work(bootstrap):
        rank, layer, t = bootstrap.rank, old.layer(bootstrap), batches[bootstrap.rank]
        if rank == 0:
            refuse_a_call(layer, t)
        else:
            layer.update_weights(old.experts_of([4]), slots=[0])
        outputs = [layer(t)]
        if rank == 0:
            layer.update_weights(new.shard(0))
        for slot in range(4 * rank):
            layer.update_weights(new.experts_of([4 + slot]), slots=[slot])
        outputs.append(layer(t))
        layer.check()
        return outputs, layer

    assert_all_compute([old, new], batches, run_ranks(work, 2, device))


def test_one_layer_for_many_weights_in_place_fails_after_a_one_sided_refusal(device):
    first, second = two_problems(device, "mega")
    batches = first.batches()

    def work(bootstrap):
        t, packs = batches[bootstrap.rank], [p.shard(bootstrap.rank) for p in (first, second)]
        backend = replace(first.backend(), weights_in_place=True)
        layer = MoEEpLayer(bootstrap, first.fleet(), packs[0], backend=backend)
        if bootstrap.rank == 1:
            refuse_a_call(partial(layer, weights=packs[0]), t)
        with pytest.raises(MoEEpTransportError, match="different steps"):
            layer.warmup(t, weights=packs[bootstrap.rank])
        layer.resynchronize()
        return [layer(t, weights=pack) for pack in packs], layer

    assert_all_compute([first, second], batches, run_ranks(work, 2, device))


def test_a_collective_call_that_one_rank_made_alone_is_named_and_recovered_from():
    problem = PathProblem("cpu", hidden=128, intermediate=64)
    batches = problem.batches()

    def work(bootstrap):
        layer = problem.layer(bootstrap)
        with pytest.raises(MoEEpTransportError, match="MISMATCH") as raised:
            layer.set_placement(layer.placement) if bootstrap.rank else layer.rebalance()
        assert all(f"called {name}" in str(raised.value) for name in ("rebalance", "set_placement"))
        if bootstrap.rank == 0:
            with pytest.raises(MoEEpTransportError, match="rank 1 called resynchronize where"):
                layer.rebalance()
        layer.resynchronize()
        return layer(batches[bootstrap.rank])

    problem.assert_accurate(batches, run_ranks(work, 2))
