"""Ranks in two network namespaces, joined by a virtual cable, in place of two nodes."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

import split_rank
from moe_ep import MoEEpTransportError, have_nixl_ep
from moe_ep.core.stores import store_through
from split_oracle import LAYOUTS

CABLE = "cable"
CASES = [f"uneven_and_empty_ranks nixl_ep cpu {layout}" for layout in LAYOUTS]
CASES.append("layer nixl_ep cpu expert_major")


def ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True).stdout


def cable_of(node):
    return json.loads(ip("-n", node, "-json", "-statistics", "link", "show", CABLE))[0]


@pytest.fixture
def nodes():
    """Two new namespaces, which reach each other and nothing else."""
    if shutil.which("ip") is None:
        pytest.skip("iproute2 is not installed")
    names = [f"moe_ep-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            other_end = ["peer", "name", CABLE, "netns", names[1]]
            ip("-n", names[0], "link", "add", CABLE, "type", "veth", *other_end)
            ip("netns", "exec", names[0], "true")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces are not permitted here: {error.stderr.strip()}")
        for node, name in enumerate(names):
            ip("-n", name, "address", "add", f"10.0.0.{node + 1}/24", "dev", CABLE)
            for device in ("lo", CABLE):
                ip("-n", name, "link", "set", device, "up")
        # UCX passes over a device whose carrier the kernel has yet to notice.
        deadline = time.monotonic() + 30
        while any(cable_of(name)["operstate"] != "UP" for name in names):
            assert time.monotonic() < deadline, "the cable did not come up"
            time.sleep(0.05)
        yield names


def test_two_ranks_on_each_of_two_nodes(nodes, tmp_path):
    if not have_nixl_ep():
        pytest.skip("NIXL is not installed")
    (tmp_path / "cases").write_text("\n".join(CASES) + "\n")
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    env.pop("UCX_NET_DEVICES", None)
    with ExitStack() as stack:
        processes = []
        for rank in range(4):
            command = [sys.executable, split_rank.__file__, str(rank), "4", tmp_path / "store"]
            process = subprocess.Popen(
                ["ip", "netns", "exec", nodes[rank // 2], *command],
                stdin=stack.enter_context((tmp_path / "cases").open()),
                stdout=subprocess.PIPE,
                text=True,
                env=env,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            answers = process.communicate(timeout=300)[0].splitlines()
            assert dict(zip(CASES, map(json.loads, answers), strict=True)) == dict.fromkeys(CASES)
            assert process.returncode == 0
    # In one round of each layout, every rank sends 16 rows of 288 values to the last, and back.
    least = len(LAYOUTS) * 2 * 16 * 288 * 2
    assert min(cable_of(nodes[0])["stats64"][way]["bytes"] for way in ("rx", "tx")) > least


def test_a_network_that_drops_packets_is_an_error_that_names_the_peer(nodes, tmp_path):
    if not have_nixl_ep():
        pytest.skip("NIXL is not installed")
    script = """if True:
        import sys, torch
        from moe_ep import *
        rank, store = int(sys.argv[1]), torch.distributed.FileStore(sys.argv[2], 2)
        MoEEpLayer(
            BootstrapConfig(2, rank, tcp_store=store, host=str(rank)),
            FleetParams(2, 1, 32),
            dummy_moe_weights(num_local_experts=1, hidden=32, intermediate=32),
            backend=MegaConfig(AutoMegaMoeConfig(32, 1)),
        )
        """
    nobody = ["lladdr", "02:00:00:00:00:01", "dev", CABLE]
    ip("-n", nodes[0], "neighbour", "replace", "10.0.0.2", *nobody)
    with ExitStack() as stack:
        processes = []
        for rank, node in enumerate(nodes):
            command = [sys.executable, "-c", script, str(rank), tmp_path / "store"]
            process = subprocess.Popen(
                ["ip", "netns", "exec", node, *command], stderr=subprocess.PIPE, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for rank, process in enumerate(processes):
            # Linux's own limit is over two minutes.
            assert f"UCX cannot reach rank {1 - rank}" in process.communicate(timeout=100)[1]


def test_the_store_for_nccl_comm_listens_towards_its_peers_alone(nodes):
    script = """if True:
        from moe_ep.core.stores import store_through
        store_through(lambda text: [text, "member elsewhere False 10.0.0.2"], 0, 60).set("a", "b")
        for table in ("tcp", "tcp6"):
            print(*(row.split()[1] for row in open(f"/proc/net/{table}") if row.split()[3] == "0A"))
        """
    (listener,) = ip("netns", "exec", nodes[0], sys.executable, "-c", script).split()
    assert int(listener.split(":")[0], 16).to_bytes(4, sys.byteorder) == bytes([10, 0, 0, 1])


def test_every_rank_hears_that_rank_0_cannot_find_its_peers_host():
    said = []

    def of_rank_0(text):
        said.append(text)
        return [text, "member elsewhere False localhost"]

    replies = iter(range(2))
    for rank, gather in enumerate((of_rank_0, lambda _: of_rank_0(said[next(replies)]))):
        with pytest.raises(MoEEpTransportError, match=r"host localhost.*own host.*tcp_store"):
            store_through(gather, rank, 60)
