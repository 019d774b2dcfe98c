"""Ctrl-C ends a wait for other ranks, long before its deadline."""

import os
import signal
import socket
import threading
import time
from contextlib import contextmanager

import pytest
import torch.distributed as dist

from layer_problem import Problem
from moe_ep import BootstrapConfig, MoEEpTransportError, _core, run_ranks
from moe_ep.core.launcher import detect_launcher
from moe_ep.core.stores import launcher_store

DEADLINE_S = 60.0

pytestmark = pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="signals need the main thread"
)


@contextmanager
def interrupted():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    begun = time.monotonic()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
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
