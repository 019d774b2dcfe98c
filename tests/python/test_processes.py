"""Ranks as processes: shared memory on the CPU, VMM handles on the GPU."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from moe_ep import BootstrapConfig, MoEEpConfigError, _core
from moe_ep.core.bootstrap_utils import find_rendezvous

RANK_SCRIPT = str(Path(__file__).with_name("process_rank.py"))
CPU_RANK = [sys.executable, RANK_SCRIPT, "cpu"]
NEW_NETWORK = ["unshare", "--net", *["--map-current-user"] * (os.geteuid() != 0)]


def run_to_end(commands, ranks, timeout_s):
    """Runs (arguments, environment) pairs side by side, and checks that every rank passed."""
    base = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen(arguments, env=base | variables, **options)
        for arguments, variables in commands
    ]
    try:
        printed = "".join(process.communicate(timeout=timeout_s)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()  # torchrun then ends its workers.
    assert [process.returncode for process in processes] == [0] * len(processes), printed
    assert all(f"rank {rank} passed" in printed for rank in range(ranks)), printed


def torchrun(ranks, device, scenarios):
    options = (
        f"-m torch.distributed.run --nnodes=1 --nproc-per-node={ranks} --rdzv-backend=c10d "
        "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    )
    arguments = [sys.executable, *options.split(), RANK_SCRIPT, device, *scenarios.split()]
    run_to_end([(arguments, {})], ranks, timeout_s=300 if device == "cpu" else 120)


def require_programs(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        pytest.skip(f"no {missing[0]}")
    if "unshare" in names and subprocess.run([*NEW_NETWORK, "true"]).returncode != 0:
        pytest.skip("this user may not make a network namespace")


@pytest.mark.parametrize(
    ("ranks", "scenarios"),
    [
        (
            2,
            "environment only_a_gather default_group only_a_gather given_store rebalance late_rank",
        ),
        (4, "environment default_group sub_groups disagreement rebalance graph"),
    ],
    ids=["2 ranks", "4 ranks"],
)
def test_torchrun(device, ranks, scenarios):
    torchrun(ranks, device, scenarios)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("library", "scenarios"),
    [("NCCL", "nccl_comm default_group nccl_comm torchs_communicator"), ("NVSHMEM", "nvshmem")],
    ids=["nccl_comm", "nvshmem"],
)
def test_with_a_library(library, scenarios):
    is_available, detail = _core.probe(_core.Library[library])
    if not is_available:
        pytest.skip(detail)
    torchrun(4, "cuda", scenarios)


def test_mpirun(tmp_path):
    require_programs("mpirun")
    variables = {
        "TMPDIR": str(tmp_path),
        "MASTER_ADDR": "",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    run_to_end([(["mpirun", "-n", "2", *CPU_RANK, "environment"], variables)], 2, timeout_s=300)
    assert list(tmp_path.glob("moe_ep*/*")) == []


def test_srun(tmp_path):
    require_programs("srun", "slurmctld", "slurmd", "ip", "unshare")
    cluster = [Path(__file__).with_name("one_host_slurm.sh"), tmp_path, "--mpi=pmi2", "-n2"]
    variables = {"TMPDIR": str(tmp_path), "MASTER_ADDR": ""}
    run_to_end([([*cluster, *CPU_RANK, "environment"], variables)], 2, timeout_s=300)
    assert list(tmp_path.glob("moe_ep*/*")) == []


def test_ranks_that_cannot_share_memory_are_told_to_count_as_hosts(tmp_path):
    require_programs("unshare")
    job = {"WORLD_SIZE": "2", "SLURM_JOB_ID": "17", "TMPDIR": str(tmp_path), "MASTER_ADDR": ""}
    commands = [([*NEW_NETWORK, *CPU_RANK, "apart"], job | {"RANK": str(r)}) for r in range(2)]
    run_to_end(commands, 2, timeout_s=300)


@pytest.mark.parametrize(
    "variables",
    [
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1",
        "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1",
        "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2",
    ],
)
def test_several_hosts_need_an_address(monkeypatch, variables):
    for setting in [*variables.split(), "MASTER_ADDR="]:
        monkeypatch.setenv(*setting.split("="))
    with pytest.raises(MoEEpConfigError, match=r"several hosts.*Set MASTER_ADDR"):
        find_rendezvous(BootstrapConfig(2, 1), 60, last_chance=True)


def test_rank_zero_serves_the_store_and_shares_it_with_a_later_group():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": str(port)}
    arguments = [*CPU_RANK, "environment", "default_group"]
    run_to_end([(arguments, variables | {"RANK": str(r)}) for r in range(2)], 2, timeout_s=300)
