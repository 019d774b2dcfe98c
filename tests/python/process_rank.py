"""One rank of test_processes.py. Usage: process_rank.py DEVICE SCENARIO..."""

import ctypes
import faulthandler
import os
import sys
import time

import torch
import torch.distributed as dist

from layer_problem import Problem, same_bits
from moe_ep import (
    AutoExpertsConfig,
    BootstrapConfig,
    MoEEpConfigError,
    MoEEpLayer,
    MoEEpTransportError,
    NcclEpConfig,
    SplitConfig,
)
from moe_ep.core.launcher import detect_launcher
from moe_ep.core.stores import store_through
from nccl_handles import make_communicator

DEVICE = sys.argv[1]
LAUNCHER = detect_launcher()
RANK, RANKS = LAUNCHER.rank, LAUNCHER.world_size
WORLD = BootstrapConfig(RANKS, RANK)


def make_problem(weight_format="bf16", **sizes):
    timeout_s = 120.0 if DEVICE == "cpu" else 15.0
    return Problem(DEVICE, weight_format, RANKS, options={"timeout_s": timeout_s}, **sizes)


def exercise(problem, layer, rank=RANK):
    batches = [problem.batches(counts)[rank] for counts in ([16, 0, 5, 1], [0] * 4, [3, 16, 9, 16])]
    outputs = [layer(t) for t in batches]
    layer.check()
    problem.assert_accurate(batches, outputs)
    assert same_bits(outputs[2], problem.layer(batch_invariant=True)(batches[2]))


def error_of(call):
    try:
        call()
    except (MoEEpConfigError, MoEEpTransportError) as error:
        return str(error)
    raise AssertionError("nothing was raised")


def shares_workspace(first, second):
    return second.describe()["peak_build_bytes"] < first.describe()["peak_build_bytes"]


def environment():
    for weight_format in ("bf16", "fp8_block"):
        problem = make_problem(weight_format)
        exercise(problem, problem.layer(WORLD))
    assert not dist.is_initialized()


def default_group():
    problem = make_problem()
    early = problem.layer(BootstrapConfig(RANKS, RANK, auto_bootstrap=False))
    dist.init_process_group("gloo")
    exercise(problem, early)
    exercise(problem, problem.layer(WORLD))
    assert "default process group" in error_of(lambda: problem.layer(BootstrapConfig(8, RANK)))


def sub_groups():
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    problem, rank = make_problem(seed=RANK % 2), RANK // 2
    bootstrap = BootstrapConfig(2, rank, process_group=groups[RANK % 2])
    exercise(problem, problem.layer(bootstrap), rank)
    foreign = BootstrapConfig(2, rank, process_group=groups[1 - RANK % 2])
    assert "process_group" in error_of(lambda: problem.layer(foreign))


def torchrun_store():
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def given_store():
    client = torchrun_store()
    problem, rank = make_problem(), RANKS - 1 - RANK
    bootstrap = BootstrapConfig(RANKS, rank, tcp_store=dist.PrefixStore("reversed", client))
    exercise(problem, problem.layer(bootstrap), rank)


def only_a_gather():
    """The store that ranks find over an NCCL communicator, here found over another channel."""
    channel, problem = torchrun_store(), make_problem()

    def gather(text):
        turn = f"{dist.is_initialized()}/{channel.add(f'turns/{RANK}', 1)}"
        channel.set(f"{turn}/{RANK}", text)
        return [channel.get(f"{turn}/{rank}").decode() for rank in range(RANKS)]

    stores = [store_through(gather, RANK, 60) for _ in range(2)]
    layers = [problem.layer(BootstrapConfig(RANKS, RANK, tcp_store=store)) for store in stores]
    assert shares_workspace(*layers)
    exercise(problem, layers[1])


def nccl_comm():
    """Pairs in reversed order, which no process group or launcher describes."""
    rank, name = 1 - RANK // 2, f"pair {RANK % 2} {dist.is_initialized()}"
    comm = make_communicator(torchrun_store(), name, rank, 2)
    problem = make_problem(seed=RANK % 2)
    bootstrap = BootstrapConfig(2, rank, nccl_comm=comm, auto_bootstrap=False)
    layers = [problem.layer(bootstrap) for _ in range(2)]
    assert shares_workspace(*layers)
    exercise(problem, layers[1], rank)
    misplaced = BootstrapConfig(4, RANK, nccl_comm=comm)
    assert f"in nccl_comm this is rank {rank} of 2" in error_of(lambda: problem.layer(misplaced))


def torchs_communicator():
    group, ones = dist.new_group(backend="nccl"), torch.ones(1, device=DEVICE)
    dist.all_reduce(ones, group=group)
    comm = group._get_backend(ones.device)._comm_ptr()
    problem = make_problem()
    experts = AutoExpertsConfig(problem.intermediate, timeout_s=15.0)
    backend = SplitConfig(comm=NcclEpConfig(), kernel=experts)
    bootstrap = BootstrapConfig(RANKS, RANK, nccl_comm=comm)
    layer = MoEEpLayer(bootstrap, problem.fleet(), problem.shard(RANK), backend=backend)
    t = problem.batches([16, 0, 5, 1])[RANK]
    y = layer(t)
    layer.check()
    layer.destroy()
    problem.assert_accurate([t], [y])
    dist.all_reduce(ones, group=group)
    assert ones.item() == RANKS**2


def nvshmem():
    os.environ["MOE_EP_MEMORY"] = "nvshmem"
    environment()
    rebalance()
    graph()
    assert ctypes.CDLL("libnvshmem_host.so.3").nvshmem_n_pes() == RANKS


def apart():
    message = error_of(lambda: make_problem().layer(WORLD).warmup())
    assert "network namespace" in message and "MOE_EP_HOST" in message


def disagreement():
    assert "top_k" in error_of(lambda: make_problem(top_k=2 + RANK % 2).layer(WORLD))


def late_rank():
    problem = make_problem(capacity=32)
    layer = problem.layer(WORLD)
    time.sleep(0.3 if RANK == 1 else 0)
    exercise(problem, layer)
    impatient = problem.layer(WORLD, timeout_s=0.3)
    if RANK != 1:
        assert "rank 1 " in error_of(impatient.warmup)
    dist.barrier()


def rebalance():
    problem = make_problem("fp8_block")
    layer, t = problem.layer(WORLD, spare_slots=1), problem.batches()[RANK]
    t.topk_ids[:, 0] = 0
    before = layer(t)
    assert layer.rebalance()["moved"] > 0
    after = layer(t)
    layer.check()
    problem.assert_accurate([t], [after])
    assert same_bits(after, before)


def graph():
    if DEVICE == "cpu":
        return
    problem = make_problem("fp8_block", hidden=1024, intermediate=256, capacity=1024)
    layer, t = problem.layer(WORLD), problem.batches([1024, 300, 0, 1])[RANK]
    captured = torch.cuda.CUDAGraph()
    layer.warmup()
    with torch.cuda.graph(captured):
        y = layer(t)
    for _ in range(3):
        t.hidden_states.neg_()
        captured.replay()
    layer.check()
    problem.assert_accurate([t], [y])


if __name__ == "__main__":
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        faulthandler.dump_traceback_later(100, exit=True)
        # NCCL refuses ranks that share a GPU, unless it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo")
        torch.cuda.set_device(LAUNCHER.local_rank % torch.cuda.device_count())
    for scenario in sys.argv[2:]:
        globals()[scenario]()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    os.write(1, f"rank {RANK} passed\n".encode())
