from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, Protocol

from moe_ep.backends.split.context import ReceivedContext
from moe_ep.config import BootstrapConfig, FleetParams
from moe_ep.core.comm.options import FleetOptions
from moe_ep.modes.config import AutoMegaMoeConfig
from moe_ep.tensors import MoEEpTensors, Tensor
from moe_ep.weights import MoEWeightPack

PEER_FAILED: str
WITH_CUDA: bool

class Library(Enum):
    NCCL = 0
    NIXL = 1
    NVSHMEM = 2

def probe(library: Library) -> tuple[bool, str]: ...
def set_library_file(library: Library, file: str) -> None: ...
def package_of(library: Library) -> str: ...
def require_gpu(index: int) -> None: ...
def gather_over_nccl(
    comm: int, rank: int, world_size: int, timeout_s: float, text: str
) -> list[str]: ...

class _StoreCallbacks(Protocol):
    def set(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes | None: ...

class Bootstrap:
    def __init__(self) -> None: ...
    @staticmethod
    def through_store(callbacks: _StoreCallbacks, group: str) -> Bootstrap: ...
    @staticmethod
    def for_threads(gpus: Sequence[int | None]) -> list[Bootstrap]: ...
    def for_rank(self, config: BootstrapConfig, stream: int, timeout_s: float) -> Bootstrap: ...
    @property
    def world_size(self) -> int: ...
    @property
    def rank(self) -> int: ...
    @property
    def stream(self) -> int: ...
    def enter(self) -> None: ...
    def leave(self, failed: bool) -> None: ...

class MegaLayer:
    def __init__(
        self,
        bootstrap: Bootstrap,
        fleet_params: FleetParams,
        weights: MoEWeightPack,
        kernel_config: AutoMegaMoeConfig,
        connect: bool,
    ) -> None: ...
    @staticmethod
    def abandon(bootstrap: Bootstrap, reason: str) -> None: ...
    def connect(self, bootstrap: Bootstrap) -> None: ...
    def forward(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        y: Tensor,
        stream: int,
        extras: MoEEpTensors | None,
        /,
    ) -> None: ...
    def forward_in_place(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, y: Tensor, stream: int, /
    ) -> bool: ...
    def trace(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        y: Tensor,
        stream: int,
        events_per_track: int,
        before_launch: Callable[[], None],
        /,
    ) -> list[tuple[int, str, bool, list[tuple[str, int, int, int, str, int, int, int]]]]: ...
    def check(self, stream: int) -> None: ...
    def describe(self) -> dict[str, Any]: ...
    def destroy(self) -> None: ...

class Received:
    """Each field is a DLPack capsule, or None."""

    rows: object
    scales: object
    counts: object
    topk_ids: object
    topk_weights: object
    results: object

class Handle:
    def dispatch(self, tokens: Tensor, stream: int, /) -> Received: ...
    def dispatch_send_only(self, tokens: Tensor, stream: int, /) -> None: ...
    def dispatch_recv_only(self, stream: int, /) -> Received: ...
    def combine(self, results: Tensor, output: Tensor, stream: int, /) -> None: ...
    def complete(self, stream: int, /) -> None: ...
    def destroy(self) -> None: ...

class Fleet:
    def __init__(
        self, bootstrap: Bootstrap, params: FleetParams, options: FleetOptions, gpu: int | None, /
    ) -> None: ...
    @staticmethod
    def abandon(bootstrap: Bootstrap, reason: str, /) -> None: ...
    def create_handle(
        self, ids: Tensor, weights: Tensor | None, total: Tensor | None, staged: bool, /
    ) -> Handle: ...
    def check(self, stream: int, /) -> None: ...
    def destroy(self) -> None: ...

class Experts:
    def __init__(
        self,
        bootstrap: Bootstrap,
        params: FleetParams,
        options: FleetOptions,
        weights: MoEWeightPack,
        kernel_config: AutoMegaMoeConfig,
        /,
    ) -> None: ...
    def run(self, context: ReceivedContext, stream: int, /) -> None: ...
    def describe(self) -> dict[str, Any]: ...

class SplitLayer:
    def __init__(
        self,
        bootstrap: Bootstrap,
        params: FleetParams,
        options: FleetOptions,
        gpu: int | None,
        experts: Experts | None,
        /,
    ) -> None: ...
    def forward(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        y: Tensor,
        stream: int,
        payload: Tensor | None,
        compute: Callable[[Received], Tensor] | None,
        timed: bool,
        /,
    ) -> tuple[float, float, float] | None: ...
    def check(self, stream: int, /) -> None: ...
    def fleet_bytes(self) -> int: ...
    def destroy(self) -> None: ...

def validate_fleet(params: FleetParams, options: FleetOptions, world_size: int, /) -> None: ...
def validate_config(
    fleet_params: FleetParams, kernel_config: AutoMegaMoeConfig, world_size: int
) -> None: ...
def gpu_of(weights: MoEWeightPack) -> int | None: ...
def format_of(
    weights: MoEWeightPack, w13_order: str, hidden_size: int, intermediate_size: int
) -> str: ...
def shape_and_gpu(tensor: Tensor, field: str) -> tuple[list[int], int | None]: ...
def empty_matrix(dtype: str, rows: int, columns: int, gpu: int | None) -> Tensor: ...
def synchronize(gpu: int, stream: int) -> None: ...
def quantize(
    weights: MoEWeightPack,
    choices: dict[str, object],
    w13_order: str,
    allocate: Callable[[dict[str, tuple[str, list[int], str]]], MoEWeightPack],
    stream: int,
) -> tuple[MoEWeightPack, float]: ...
def dequantize(
    weights: MoEWeightPack,
    w13_order: str,
    allocate: Callable[[dict[str, tuple[str, list[int], str]]], MoEWeightPack],
    stream: int,
) -> MoEWeightPack: ...
