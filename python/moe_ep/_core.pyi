from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, Protocol, type_check_only

from moe_ep.backends.split.context import ReceivedContext
from moe_ep.config import BootstrapConfig, FleetParams
from moe_ep.core.comm.options import FleetOptions
from moe_ep.options import AutoMegaMoeConfig
from moe_ep.planning.forecast import Deployment
from moe_ep.tensors import MoEEpTensors, Tensor
from moe_ep.weights import MoEWeightPack

PEER_FAILED: str
USUAL_TOLERANCE: float
WITH_CUDA: bool

class Library(Enum):
    NCCL = 0
    NIXL = 1
    NVSHMEM = 2

def probe(library: Library) -> tuple[bool, str]: ...
def set_library_file(library: Library, file: str) -> None: ...
def package_of(library: Library) -> str: ...
def require_gpu(gpu: int, /) -> None: ...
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
    def all_gather(self, text: str, operation: str, awaited: str, /) -> list[str]: ...
    def survey(self, gpu: int | None) -> list[tuple[int, str, float, float]]: ...
    @property
    def world_size(self) -> int: ...
    @property
    def rank(self) -> int: ...
    @property
    def stream(self) -> int: ...
    def enter(self) -> None: ...
    def interrupt(self) -> None: ...
    def leave(self, failed: bool) -> None: ...

class FaultMask:
    def active(self, stream: int, /) -> list[int]: ...
    def epoch(self, stream: int, /) -> int: ...
    def has_fault(self, stream: int, /) -> bool: ...
    def clear(self, stream: int, /) -> None: ...
    def set_active(self, mask: list[int], stream: int, /) -> None: ...
    def readmit(self, bootstrap: Bootstrap, /) -> None: ...
    def reconcile(
        self, bootstrap: Bootstrap, timeout_s: float, takeover_s: float, /
    ) -> list[int]: ...

def share_of(num_experts: int, world_size: int, rank: int, /) -> tuple[int, int]: ...
def plan_placement(
    load: list[int],
    world_size: int,
    spare_slots: int,
    current: list[list[int]] | None,
    tolerance: float,
    /,
) -> list[list[int]]: ...

@type_check_only
class _HoldsWeights:
    def save_weights(self, stream: int, /) -> tuple[str, dict[int, object]]: ...
    def load_weights(self, layout: str, experts: dict[int, Tensor], stream: int, /) -> None: ...
    def read_weights(self, slots: list[int] | None, stream: int, /) -> dict[str, Any]: ...
    def update_weights(
        self, weights: MoEWeightPack, slots: list[int] | None, stream: int, /
    ) -> None: ...
    def expert_load(self, reset: bool, stream: int, /) -> list[int]: ...
    def describe(self) -> dict[str, Any]: ...

@type_check_only
class Collective:
    """What layers and fleets have in common."""

    def faults(self) -> FaultMask: ...
    def check(self, stream: int, /) -> None: ...
    def resynchronize(self, bootstrap: Bootstrap, /) -> None: ...
    def destroy(self) -> None: ...

class MegaLayer(Collective, _HoldsWeights):
    def __init__(
        self,
        bootstrap: Bootstrap,
        fleet_params: FleetParams,
        weights: MoEWeightPack,
        kernel_config: AutoMegaMoeConfig,
        connect: bool,
        masks_ranks: bool = False,
        capacity: int | None = None,
        weights_in_place: bool = False,
        shared_expert: MoEWeightPack | None = None,
    ) -> None: ...
    def update_shared_expert(self, weights: MoEWeightPack, stream: int, /) -> None: ...
    def connect(self, bootstrap: Bootstrap, /) -> None: ...
    def move_weights_into(self, storage: Tensor, stream: int, /) -> None: ...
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
    ) -> list[tuple[int, str, bool, list[tuple[str, int, int, int, str, int, int, int, bool]]]]: ...
    def update_topology(self, bootstrap: Bootstrap, capacity: int | None, /) -> list[int]: ...
    def launch_early(self, early: bool, /) -> None: ...
    def count_load(self, counts: bool, /) -> None: ...
    def set_knobs(self, knobs: dict[str, int], /) -> None: ...
    def tune(
        self, bootstrap: Bootstrap, batch: MoEEpTensors, y: Tensor, stream: int, search: object, /
    ) -> tuple[dict[str, int], float, float, int] | None: ...
    def set_placement(self, bootstrap: Bootstrap, placement: list[list[int]], /) -> None: ...
    def rebalance(
        self, bootstrap: Bootstrap, load: list[int] | None, tolerance: float, /
    ) -> dict[str, Any]: ...
    def placement(self) -> list[list[int]]: ...
    def raise_recorded_errors(self) -> None: ...
    def count_refusal(self, stream: int, /) -> None: ...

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

class Fleet(Collective):
    def __init__(
        self, bootstrap: Bootstrap, params: FleetParams, options: FleetOptions, gpu: int | None, /
    ) -> None: ...
    @staticmethod
    def abandon(bootstrap: Bootstrap, reason: str, /) -> None: ...
    def create_handle(
        self, ids: Tensor, weights: Tensor | None, total: Tensor | None, staged: bool, /
    ) -> Handle: ...

class Experts(_HoldsWeights):
    def __init__(
        self,
        bootstrap: Bootstrap,
        params: FleetParams,
        options: FleetOptions,
        weights: MoEWeightPack,
        kernel_config: AutoMegaMoeConfig,
        /,
    ) -> None: ...
    def regrouped(self, bootstrap: Bootstrap, options: FleetOptions, /) -> Experts: ...
    def missing_slots(self) -> list[int]: ...
    def run(self, context: ReceivedContext, stream: int, /) -> None: ...

class SplitLayer(Collective):
    def __init__(
        self,
        bootstrap: Bootstrap,
        params: FleetParams,
        options: FleetOptions,
        gpu: int | None,
        experts: Experts | None,
        /,
        name: str = "",
        wrapped: Experts | None = None,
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
    def raise_recorded_errors(self) -> None: ...
    def count_refusal(self, stream: int, /) -> None: ...
    def fleet_bytes(self) -> int: ...

class Router:
    def __init__(
        self,
        gpu: int | None,
        num_experts: int,
        top_k: int,
        scoring: str,
        num_groups: int = ...,
        top_groups: int = ...,
        group_top_k: int = ...,
        renormalize: bool = ...,
        epsilon: float = ...,
        scale: float = ...,
    ) -> None: ...
    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        topk_ids: Tensor,
        topk_weights: Tensor,
        stream: int,
        ids_given: bool = False,
    ) -> None: ...

class BlockRouter:
    def __init__(
        self,
        rule: Router,
        weight: Tensor,
        logit_bias: Tensor | None,
        correction_bias: Tensor | None,
        shared_gate: Tensor | None,
        shared_slots: int,
        stream: int,
        /,
        in_place: bool = False,
    ) -> None: ...
    def product_columns(self) -> int: ...
    def few_tokens(self) -> int: ...
    def multiply(
        self,
        x: Tensor,
        products: Tensor,
        stream: int,
        /,
        weights: tuple[Tensor | None, ...] | None = None,
    ) -> None: ...
    def route(
        self,
        x: Tensor,
        products: Tensor | None,
        logits: Tensor | None,
        topk_ids: Tensor | None,
        topk_weights: Tensor | None,
        outputs: list[Tensor],
        stream: int,
        /,
        weights: tuple[Tensor | None, ...] | None = None,
        is_padding: Tensor | None = None,
    ) -> None: ...

def shared_expert_slots(
    rank: int,
    world_size: int,
    capacity: int | None,
    fleet_params: FleetParams,
    weights: MoEWeightPack,
    kernel_config: AutoMegaMoeConfig,
    shared: MoEWeightPack,
    /,
) -> int: ...
def fork_depth() -> int: ...
def validate_fleet(params: FleetParams, options: FleetOptions, world_size: int, /) -> None: ...

KNOBS: tuple[str, ...]

def own_knobs(knobs: object, /) -> dict[str, int]: ...
def card_name(gpu: int, /) -> str: ...
def packed_expert_bytes(
    fleet_params: FleetParams, weights: MoEWeightPack, kernel_config: AutoMegaMoeConfig, /
) -> int: ...
def validate_config(
    fleet_params: FleetParams,
    kernel_config: AutoMegaMoeConfig,
    world_size: int,
    capacity: int | None = None,
) -> None: ...
def forecast(
    params: FleetParams,
    config: AutoMegaMoeConfig,
    deployment: Deployment,
    constants: dict[str, float],
    backend: str,
    layout: str,
    /,
) -> dict[str, Any]: ...
def rank_paths(
    params: FleetParams,
    config: AutoMegaMoeConfig,
    deployment: Deployment,
    constants: dict[str, float],
    /,
) -> list[dict[str, Any]]: ...
def gpu_of(weights: MoEWeightPack, /) -> int | None: ...
def format_of(
    weights: MoEWeightPack, w13_order: str | None, hidden_size: int, intermediate_size: int
) -> str: ...
def shape_and_gpu(tensor: Tensor, field: str) -> tuple[list[int], int | None]: ...
def empty_matrix(dtype: str, rows: int, columns: int, gpu: int | None) -> Tensor: ...
def synchronize(gpu: int, stream: int, /) -> None: ...
def quantize(
    weights: MoEWeightPack,
    choices: dict[str, object],
    w13_order: str | None,
    allocate: Callable[[dict[str, tuple[str, list[int], str]]], MoEWeightPack],
    stream: int,
) -> tuple[MoEWeightPack, float]: ...
