"""Ranks as processes: shared memory on the CPU, VMM handles on the GPU."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

RANK_SCRIPT = str(Path(__file__).with_name("process_rank.py"))


def run_to_end(commands, ranks, timeout_s):
    """Runs (arguments, environment) pairs side by side, and checks that every rank passed."""
    base = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen([sys.executable, *arguments], env=base | variables, **options)
        for arguments, variables in commands
    ]
    try:
        printed = "".join(process.communicate(timeout=timeout_s)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()  # torchrun then ends its workers.
    assert [process.returncode for process in processes] == [0] * len(processes), printed
    assert all(f"rank {rank} passed" in printed for rank in range(ranks)), printed


@pytest.mark.parametrize(
    ("ranks", "scenarios"),
    [
        (2, "environment default_group given_store late_rank"),
        (4, "environment default_group sub_groups disagreement graph"),
    ],
    ids=["2 ranks", "4 ranks"],
)
def test_torchrun(device, ranks, scenarios):
    torchrun = (
        f"-m torch.distributed.run --nnodes=1 --nproc-per-node={ranks} --rdzv-backend=c10d "
        "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    )
    arguments = [*torchrun.split(), RANK_SCRIPT, device, *scenarios.split()]
    run_to_end([(arguments, {})], ranks, timeout_s=300 if device == "cpu" else 120)


@pytest.mark.parametrize(
    ("rank", "size", "job"),
    [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID"),
    ],
    ids=["mpirun", "srun"],
)
def test_variables_of_launchers_that_give_no_address(tmp_path, rank, size, job):
    variables = {size: "2", job: "17", "TMPDIR": str(tmp_path), "MASTER_ADDR": ""}
    arguments = [RANK_SCRIPT, "cpu", "environment"]
    run_to_end([(arguments, variables | {rank: str(r)}) for r in range(2)], 2, timeout_s=300)
    assert list(tmp_path.glob("moe_ep*/*")) == []


def test_rank_zero_serves_the_store_and_shares_it_with_a_later_group():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": str(port)}
    arguments = [RANK_SCRIPT, "cpu", "environment", "default_group"]
    run_to_end([(arguments, variables | {"RANK": str(r)}) for r in range(2)], 2, timeout_s=300)
