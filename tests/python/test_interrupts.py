"""Ctrl-C ends a wait for other ranks, long before its deadline."""

import os
import signal
import socket
import threading
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from either_path import PathProblem, each_path
from layer_problem import Problem, same_bits
from moe_ep import (
    BootstrapConfig,
    FleetAlgoKnobFaultTolerance,
    MoEEpConfigError,
    MoEEpLayer,
    MoEEpTransportError,
    _core,
    have_nixl_ep,
    run_ranks,
)
from moe_ep.core.launcher import detect_launcher
from moe_ep.core.stores import launcher_store

DEADLINE_S = 60.0

pytestmark = pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="signals need the main thread"
)


@contextmanager
def interrupted(handler=signal.default_int_handler, error=KeyboardInterrupt, after_s=0.2):
    earlier = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(after_s, os.kill, (os.getpid(), signal.SIGINT))
    begun = time.monotonic()
    timer.start()
    try:
        with pytest.raises(error):
            yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, earlier)
    assert time.monotonic() - begun < DEADLINE_S / 2


@pytest.fixture(scope="module")
def problem():
    return Problem("cpu", options={"timeout_s": DEADLINE_S})


@pytest.mark.parametrize("kind", ["c10d", "C++"])
def test_at_a_store_and_the_peer_hears_of_it(problem, kind):
    stores = [dist.HashStore()] * 2 if kind == "c10d" else _core.Bootstrap.for_threads([None] * 2)
    with interrupted():
        problem.layer(BootstrapConfig(2, 0, tcp_store=stores[0]))
    with pytest.raises(MoEEpTransportError, match=r"(?s)rank 0 raised: .*KeyboardInterrupt"):
        problem.layer(BootstrapConfig(2, 1, tcp_store=stores[1]))


def test_before_rank_zero_serves_the_store(problem, monkeypatch):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        port = str(silent.getsockname()[1])
        job = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        for name, value in job.items():
            monkeypatch.setenv(name, value)
        with interrupted():
            problem.layer(BootstrapConfig(2, 1))
        with pytest.raises(MoEEpTransportError, match=rf"no store answered.*MASTER_PORT \({port}"):
            launcher_store(detect_launcher(), timeout_s=0.1)


def test_in_run_ranks_and_the_threads_end(problem):
    ended = threading.Event()

    def work(bootstrap):
        if bootstrap.rank == 1:
            try:
                problem.layer(bootstrap)
            finally:
                ended.set()

    with interrupted():
        run_ranks(work, 2)
    assert ended.wait(DEADLINE_S / 2)


def test_in_run_ranks_and_python_still_awaits_a_busy_rank_at_exit():
    threads, go_on = [], threading.Event()

    def work(bootstrap):
        threads.append(threading.current_thread())
        go_on.wait(DEADLINE_S)

    with interrupted():
        run_ranks(work, 2)
    alive = [thread.is_alive() for thread in threads]
    go_on.set()
    assert alive == [True, True]


@each_path
@pytest.mark.parametrize("masks", [False, True], ids=["plain", "masks"])
def test_in_a_cpu_forward_and_the_layer_can_move_on(path, masks):
    options = {"timeout_s": DEADLINE_S, "max_sms": 3}
    knobs = [FleetAlgoKnobFaultTolerance(enabled=masks)]
    problem = PathProblem("cpu", path=path, knobs=knobs, options=options)
    (layer, peer), t = run_ranks(problem.layer, 2), problem.batch(5)
    with interrupted():
        layer(t)
    with pytest.raises(MoEEpTransportError, match="interrupted"):
        layer(t)
    if not masks:
        with pytest.raises(MoEEpTransportError, match="rank 0 was interrupted"):
            peer.warmup(t)
    layer.update_topology(BootstrapConfig(1, 0))
    layer.update_weights(problem.pack)
    problem.assert_accurate([t], [layer(t)])


def test_in_an_exchange_over_nixl(problem):
    if not have_nixl_ep():
        pytest.skip("no NIXL")

    def connect(bootstrap):
        layer = MoEEpLayer(bootstrap, problem.fleet(), None, (), "nixl_ep")
        layer(t)  # Without weights, only this may tell it its device.
        return layer

    t = problem.batch(5)
    layer, _peer = run_ranks(connect, 2)
    with interrupted():
        layer(t)
    with pytest.raises(MoEEpTransportError, match="interrupted"):
        layer(problem.batch(5))


@each_path
def test_in_one_ranks_long_forward_which_can_be_repeated(path):
    problem = PathProblem("cpu", experts=2, hidden=256, intermediate=1024, capacity=2048, path=path)
    layer, short, long = problem.layer(max_sms=1), problem.batch(3), problem.batch(2048)
    before = layer(short)
    with interrupted(after_s=0.1):
        while True:
            layer(long)
    assert same_bits(layer(short), before)
    layer.check()


@each_path
def test_in_run_ranks_and_a_forward_ends(path):
    problem = PathProblem("cpu", path=path, options={"timeout_s": DEADLINE_S})
    layers, t, ended = run_ranks(problem.layer, 2), problem.batch(5), threading.Event()

    def work(bootstrap):
        try:
            layers[0](t)
        finally:
            ended.set()

    with interrupted():
        run_ranks(work, 1)
    assert ended.wait(DEADLINE_S / 2)


def test_a_handler_that_destroys_the_waiting_layer_is_refused(problem):
    layer, _peer = run_ranks(problem.layer, 2)
    with interrupted(lambda *_: layer.destroy(), MoEEpConfigError):
        layer(problem.batch(5))


@pytest.mark.gpu
@each_path
def test_in_check_while_the_gpu_waits(path):
    problem = PathProblem("cuda", path=path)
    batches = problem.batches()

    def start(bootstrap):
        layer = problem.layer(bootstrap)
        layer.warmup(batches[bootstrap.rank])
        return layer

    layers, streams = run_ranks(start, 2, "cuda"), [torch.cuda.Stream(), torch.cuda.Stream()]
    for stream in streams:  # Allocating could stall behind the waiting kernel.
        with torch.cuda.stream(stream):
            torch.empty_like(batches[0].hidden_states)
    with torch.cuda.stream(streams[0]):
        first = layers[0](batches[0])
        with interrupted():
            layers[0].check()
    with torch.cuda.stream(streams[1]):
        second = layers[1](batches[1])
    for layer in layers:
        layer.check()
    problem.assert_accurate(batches, [first, second])
