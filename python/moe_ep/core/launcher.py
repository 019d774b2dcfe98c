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
        if rank in os.environ and size in os.environ:
            local = local_rank if local_rank in os.environ else rank
            return Launcher(name, *map(integer_variable, (rank, size, local)))
    return None
