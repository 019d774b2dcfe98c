"""Who the ranks are, and the sizes that they agree on."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from moe_ep.errors import MoEEpConfigError

if TYPE_CHECKING:
    from torch._C._distributed_c10d import ProcessGroup, Store


class EpAlgorithm(IntEnum):
    """How the split path moves tokens."""

    LOW_LATENCY = 0
    HIGH_THROUGHPUT = 1


class EpLayout(IntEnum):
    """How the split path lays out received tokens."""

    EXPERT_MAJOR = 1
    RANK_MAJOR = 2


def require_integer(name: str, value: Any, minimum: int) -> None:
    """Refuses what is not an integer from `minimum` up that fits the core's 64 bits."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise MoEEpConfigError(f"{name} is {value!r}; pass an integer of at least {minimum}.")
    if operator.index(value).bit_length() > 63:
        raise MoEEpConfigError(f"{name} is {value!r}; pass an integer below 2**63.")


@dataclass(frozen=True)
class BootstrapConfig:
    """This rank's place in its group.

    Attributes:
        world_size: Ranks in the expert-parallel group.
        rank: This rank, counted within that group.
        stream: A `cudaStream_t` to run on; 0 means torch's current stream.
        auto_bootstrap: Whether ranks may meet through the launcher's environment.
        nccl_comm: An `ncclComm_t`, for the NCCL transport.
        process_group: The group whose store the ranks meet through; else torch's default.
        tcp_store: A c10d store to meet through, in place of any group.
        device: The index of this rank's GPU; else the weights' GPU.
    """

    world_size: int
    rank: int
    stream: int = 0
    auto_bootstrap: bool = True
    nccl_comm: int | None = None
    process_group: ProcessGroup | None = None
    tcp_store: Store | None = None
    device: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        require_integer("world_size", self.world_size, 1)
        require_integer("rank", self.rank, 0)
        require_integer("stream", self.stream, 0)
        if self.device is not None:
            require_integer("device", self.device, 0)
        if self.rank >= self.world_size:
            raise MoEEpConfigError(
                f"rank is {self.rank}, but world_size is {self.world_size}; "
                f"pass a rank from 0 to {self.world_size - 1}."
            )


@dataclass(frozen=True)
class FleetParams:
    """The sizes that every rank builds its layer for. The mega path ignores the last three."""

    num_experts: int
    max_tokens_per_rank: int
    token_hidden_size: int
    dtype_bytes: int = 2
    algorithm: EpAlgorithm = EpAlgorithm.LOW_LATENCY
    layout: EpLayout = EpLayout.EXPERT_MAJOR

    def __post_init__(self) -> None:
        for name in ("num_experts", "max_tokens_per_rank", "token_hidden_size", "dtype_bytes"):
            require_integer(name, getattr(self, name), 1)
        for name, choices in (("algorithm", EpAlgorithm), ("layout", EpLayout)):
            if (value := getattr(self, name)) not in list(choices):
                names = " or ".join(f"{choices.__name__}.{n}" for n in choices.__members__)
                raise MoEEpConfigError(f"{name} is {value!r}; pass {names}.")
        if self.layout == EpLayout.RANK_MAJOR and self.algorithm != EpAlgorithm.LOW_LATENCY:
            raise MoEEpConfigError(
                "layout is RANK_MAJOR, but algorithm is HIGH_THROUGHPUT; "
                "pass algorithm=EpAlgorithm.LOW_LATENCY."
            )
