"""What crosses the network, as the operating system counts it, and `moe-ep doctor` on that."""

import json
import os
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
import torch

from moe_ep import MoEEpTransportError
from moe_ep.planning.forecast import SHIPPED, Calibration, Deployment, Scenario
from moe_ep.workload.formats import FORMATS, random_weights
from moe_ep.workload.shapes import Shape, build_layer, local_experts, random_batch, uniform_routing
from several_hosts import needs_nixl, run_on_hosts

pytestmark = needs_nixl
CPU = torch.device("cpu")


def own_tcp_sockets():
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(descriptor))) as each:
                if each.proto == socket.IPPROTO_TCP:
                    yield each


def received_bytes():
    """tcpi_bytes_received, over all connections of this process."""
    infos = (
        each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136) for each in own_tcp_sockets()
    )
    return sum(struct.unpack_from("Q", info, 128)[0] for info in infos)


def listeners():
    is_listening = (socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    return {each.getsockname()[:2] for each in own_tcp_sockets() if each.getsockopt(*is_listening)}


def bytes_of_a_call(shape, name, hosts, tokens, capacity, *path):
    """Returns them, and the ranks' ids."""
    batches = [
        random_batch(shape, uniform_routing(shape, tokens, seed=rank), CPU)
        for rank in range(len(hosts))
    ]
    counts, before = [], listeners()
    barrier = threading.Barrier(len(hosts), lambda: counts.append(received_bytes()), timeout=120)

    def work(bootstrap):
        experts = local_experts(shape, bootstrap.rank, len(hosts))
        weights = random_weights(shape, FORMATS[name], experts, CPU)
        layer = build_layer(bootstrap, shape, weights, capacity, (), *path)
        barrier.wait()
        layer(batches[bootstrap.rank])
        barrier.wait()
        return layer

    layers = run_on_hosts(work, hosts, "cpu")
    assert {address for address, _ in listeners() - before} in ({"127.0.0.1"}, {"::1"})
    for layer in layers:
        layer.destroy()
    return counts[1] - counts[0], [t.topk_ids for t in batches]


@pytest.mark.parametrize(
    ("hosts", "name", "tokens"),
    [("aabb", "fp8_block", 64), ("abcd", "bf16", 64), ("aaab", "fp8_block", 1100)],
)
def test_a_token_crosses_once_each_way_for_each_host(hosts, name, tokens):
    shape = Shape("", 1024, 32, 8, 2)
    counted, ids = bytes_of_a_call(shape, name, hosts, tokens, 2048)
    host_of = torch.tensor([ord(host) for host in hosts]).repeat_interleave(2)
    visits = sum(
        len(set(token) - {ord(host)})
        for host, own in zip(hosts, ids, strict=True)
        for token in host_of[own].tolist()
    )
    rows = visits * shape.hidden * (3 if name == "fp8_block" else 4)
    assert rows < counted < 1.05 * rows


@pytest.mark.parametrize(("hosts", "name"), [("aabb", "fp8_block"), ("abcd", "bf16")])
def test_the_planners_bytes_are_those_that_are_counted(hosts, name):
    shape, tokens = Shape("", 1024, 128, 16, 4), 300
    counted, _ = bytes_of_a_call(shape, name, hosts, tokens, 1024)
    site = Deployment(len(hosts), tokens, 1024, gpus_per_node=hosts.count("a"))
    plan = Scenario(shape, name, site).predict(Calibration.load(SHIPPED).constants)
    planned = len(hosts) * (plan["dispatch_network_bytes"] + plan["combine_network_bytes"])
    assert counted == pytest.approx(planned, rel=0.02)


def test_hosts_share_no_memory_whatever_ucx_may_use(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "all")
    shape = Shape("", 1024, 32, 2, 2)
    assert bytes_of_a_call(shape, "bf16", "ab", 64, 64)[0] > 2 * 64 * 4 * shape.hidden


def test_a_variable_that_leaves_ucx_no_network_is_named(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "self")
    with pytest.raises(MoEEpTransportError, match=r"NET_DEVICES=lo.*unset UCX_TLS=self"):
        bytes_of_a_call(Shape("", 64, 32, 2, 2), "bf16", "ab", 1, 1)


def test_nixl_ep_sends_only_routed_rows():
    shape = Shape("", 2048, 32, 8, 3)
    counted, ids = bytes_of_a_call(shape, "bf16", "aabb", 32, 256, "nixl_ep", "expert_major")
    rows = sum(int((own // 2 != rank).sum()) for rank, own in enumerate(ids)) * 4 * shape.hidden
    assert rows < counted < 1.05 * rows


def test_doctor_tests_every_pair_of_ranks(device, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    place = {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3", "TMPDIR": str(tmp_path)} | hidden
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "moe_ep", "doctor", "--json", "--require", "pairs"],
            env=os.environ | place | {"RANK": str(rank), "MOE_EP_HOST": host},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for rank, host in enumerate("aab")
    ]
    try:
        printed = [rank.communicate(timeout=200) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * 3, printed
    document = json.loads(b"".join(output for output, _ in printed))
    places = [(each["rank"], each["parts"][-1]["detail"]) for each in document["ranks"]]
    assert places == [(rank, f"Rank {rank} of 3 under torchrun") for rank in range(3)]
    assert document["parts"][:-1] == document["ranks"][0]["parts"]
    pairs = {(pair["rank"], pair["peer"]): pair for pair in document["pairs"]}
    assert set(pairs) == {(a, b) for a in range(3) for b in range(3) if a != b}
    for ends, pair in pairs.items():
        assert pair["path"].startswith("NIXL over TCP on lo" if 2 in ends else "Shared memory")
        assert pair["latency_us"] > 0
        assert pair["gb_per_s"] > 0
