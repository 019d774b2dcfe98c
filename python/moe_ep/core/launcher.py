"""What torchrun, mpirun or srun told this process through its environment."""

from __future__ import annotations

import os
from dataclasses import dataclass

from moe_ep.errors import MoEEpConfigError

# The variables for rank, size and local rank. Inner launchers come first: a torchrun or mpirun
# inside a Slurm job inherits Slurm's. SLURM_STEP_NUM_TASKS is set by srun, not by sbatch.
_VARIABLES = (
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
# The variables for the number of ranks on this host.
_LOCAL_SIZES = {
    "torchrun": ("LOCAL_WORLD_SIZE",),
    "mpirun": ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
}


@dataclass(frozen=True)
class Launcher:
    """The launcher that started this process, and the process's place among its ranks."""

    name: str
    rank: int
    world_size: int
    local_rank: int


def integer_variable(name: str) -> int:
    """The environment variable `name`, which must be set."""
    text = os.environ[name]
    if not text.strip().isdecimal():
        raise MoEEpConfigError(f"{name} is {text!r}; set it to a whole number, or unset it.")
    return int(text)


def distribution_disabled() -> bool:
    """Whether MEGA_NO_DIST=1 asks for one rank and no group."""
    return os.environ.get("MEGA_NO_DIST") == "1"


def detect_launcher() -> Launcher | None:
    """The launcher that started this process; None without one, or with MEGA_NO_DIST=1."""
    if distribution_disabled():
        return None
    for name, rank, size, local_rank in _VARIABLES:
        if rank == "PMI_RANK" and local_rank not in os.environ and "SLURM_LOCALID" in os.environ:
            continue  # srun --mpi=pmi2 sets PMI's rank and size, but not its local rank.
        if rank in os.environ and size in os.environ:
            local = local_rank if local_rank in os.environ else rank
            return Launcher(name, *map(integer_variable, (rank, size, local)))
    return None


def spans_hosts(launcher: Launcher) -> bool:
    """Whether the launcher says that its ranks are on several hosts."""
    if launcher.name == "srun":
        return os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1"
    names = (name for name in _LOCAL_SIZES[launcher.name] if name in os.environ)
    return any(integer_variable(name) < launcher.world_size for name in names)
