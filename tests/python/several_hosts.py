"""Thread ranks that count as several hosts, and so meet over NIXL on loopback."""

import threading
from dataclasses import replace

import pytest
import torch

from layer_problem import rows
from moe_ep import MoEEpTensors, have_nixl_ep, run_ranks

needs_nixl = pytest.mark.skipif(not have_nixl_ep(), reason="NIXL is not installed")


def run_on_hosts(work, hosts, device):
    """`hosts` has a letter for each rank."""
    return run_ranks(lambda own: work(replace(own, host=hosts[own.rank])), len(hosts), device)


def run_calls(problem, hosts, calls, **options):
    """Returns outputs[call][rank]. On a GPU the calls replay one graph, so they are of one size."""
    outputs = [[torch.empty_like(t.hidden_states) for t in call] for call in calls]
    static = [
        MoEEpTensors(t.hidden_states.clone(), t.topk_ids.clone(), t.topk_weights.clone())
        for t in calls[0]
    ]
    # Captures and allocations wait for the whole device, so no rank runs meanwhile.
    barrier, one_at_a_time = threading.Barrier(len(hosts), timeout=120), threading.Lock()

    def work(bootstrap):
        rank, layer = bootstrap.rank, problem.layer(bootstrap, **options)
        assert layer.describe()["hosts"] == len(set(hosts))
        call = layer
        if problem.device == "cuda":
            call = captured(layer, static[rank], barrier, one_at_a_time)
        for batches, results in zip(calls, outputs, strict=True):
            results[rank].copy_(call(batches[rank]))
        layer.check()
        barrier.wait()

    run_on_hosts(work, hosts, problem.device)
    return outputs


def captured(layer, static, barrier, one_at_a_time):
    """A function like `layer`, which replays a graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    layer.warmup(rows(static, slice(0, 1)))
    barrier.wait()
    with one_at_a_time, torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        y = layer(static)
    barrier.wait()

    def replay(t):
        for name in ("hidden_states", "topk_ids", "topk_weights"):
            getattr(static, name).copy_(getattr(t, name))
        graph.replay()
        return y

    return replay


def flat(calls):
    return [each for call in calls for each in call]
