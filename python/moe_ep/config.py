"""Who the ranks are, the sizes that they agree on, and the records of the split path's calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any

from moe_ep.errors import MoEEpConfigError
from moe_ep.tensors import Tensor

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


class QuantType(Enum):
    """What `FleetAlgoKnobQuantization` can ask for."""

    FP8E4M3 = "fp8e4m3"
    FP8E5M2 = "fp8e5m2"
    NVFP8 = "nvfp8"
    UE8M0 = "ue8m0"


def require_integer(name: str, value: Any, minimum: int) -> None:
    """Refuses what is not an integer from `minimum` up that fits the core's 64 bits."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise MoEEpConfigError(f"{name} is {value!r}; pass an integer of at least {minimum}.")
    if operator.index(value).bit_length() > 63:
        raise MoEEpConfigError(f"{name} is {value!r}; pass an integer below 2**63.")


def require_type(name: str, value: object, wanted: type) -> None:
    """Refuses a `value` that is no `wanted`."""
    if not isinstance(value, wanted):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a {wanted.__name__}.")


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
        host: The host that this rank counts as; else MOE_EP_HOST, or else its machine. Ranks of
            different hosts never map each other's memory.
    """

    world_size: int
    rank: int
    stream: int = 0
    auto_bootstrap: bool = True
    nccl_comm: int | None = None
    process_group: ProcessGroup | None = None
    tcp_store: Store | None = None
    device: int | None = field(default=None, kw_only=True)
    host: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        require_integer("world_size", self.world_size, 1)
        require_integer("rank", self.rank, 0)
        require_integer("stream", self.stream, 0)
        if self.device is not None:
            require_integer("device", self.device, 0)
        if self.host is not None and not (isinstance(self.host, str) and self.host):
            raise MoEEpConfigError(f"host is {self.host!r}; pass a name, or None.")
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


@dataclass(frozen=True, eq=False)
class HandleParams:
    """A round's routing: int32 or int64 [T, K] of global experts, with -1 for an unused route."""

    topk_ids: Tensor


@dataclass(frozen=True, eq=False)
class DispatchInputParams:
    """`x` holds one tensor: the tokens, [T, H] or narrower."""

    x: Sequence[Tensor]


@dataclass(frozen=True, eq=False)
class DispatchOutput:
    """Views of the fleet's memory, which its next dispatch overwrites.

    Rows come in the order of their source rank, then their token. Those past the counts are
    undefined.

    Attributes:
        expert_tensors: Expert-major: [L, M * W, H]. Otherwise [W, M, H].
        num_tokens: M * W.
        recv_topk_idx: [M * W, K] of local experts, and -1 for other routes. None if expert-major.
        recv_topk_weights: float32, like `recv_topk_idx`, and 0 where that is -1.
        expert_counts: int32. Expert-major: [L], each expert's rows. Otherwise [W], each source's.
        recv_total_counter: The target of `HandleAlgoKnobNumReceivedTokens`, if there is one.
        expert_scales: With FP8 dispatch, float32: like `expert_tensors`, but H / 128 wide.
    """

    expert_tensors: Tensor
    num_tokens: int | Callable[[], int]
    recv_topk_idx: Tensor | None = None
    recv_topk_weights: Tensor | None = None
    expert_counts: Tensor | None = None
    recv_total_counter: Tensor | None = None
    expert_scales: Tensor | None = None

    def get_num_tokens(self) -> int:
        """`num_tokens`, or what it returns."""
        return int(self.num_tokens() if callable(self.num_tokens) else self.num_tokens)


@dataclass(frozen=True, eq=False)
class CombineInputParams:
    """`x` holds one tensor: the results, which lie as the received rows do. `out` is [T, H]."""

    x: Sequence[Tensor]
    out: Tensor | None = None


@dataclass(frozen=True, eq=False)
class CombineOutput:
    """Each token's sum: the given `out`, or else a new tensor."""

    x: Tensor
