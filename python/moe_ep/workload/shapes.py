"""Shapes, and the seeded tokens, routing and layers that the commands run them with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from moe_ep import (
    AlgoKnob,
    AutoExpertsConfig,
    AutoMegaMoeConfig,
    BootstrapConfig,
    EpAlgorithm,
    EpLayout,
    FleetParams,
    MegaConfig,
    MoEEpConfigError,
    MoEEpMegaLayer,
    MoEEpSplitLayer,
    MoEEpTensors,
    MoEModelConfig,
    MoEWeightPack,
    SplitConfig,
)
from moe_ep.core.calls import MAX_TOP_K
from moe_ep.core.conversion import WIDTH_MULTIPLE

Layer = MoEEpMegaLayer | MoEEpSplitLayer

MAX_EXPERTS = 4096


@dataclass(frozen=True)
class Shape:
    """The sizes of one MoE layer, and what its experts compute."""

    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    activation: str = "swiglu"
    clamp: float | None = None
    apply_weight_on_input: bool = False

    @classmethod
    def of(cls, name: str, config: MoEModelConfig) -> Shape:
        """A model's config has the other fields, in the same order."""
        return cls(name, *astuple(config))

    @property
    def matrices(self) -> list[tuple[str, int, int, int]]:
        """For w13 and w2: the name, the number of stacked parts, and a part's rows and columns."""
        parts = 1 if self.activation == "relu2" else 2
        return [
            ("w13", parts, self.intermediate, self.hidden),
            ("w2", 1, self.hidden, self.intermediate),
        ]

    @property
    def arithmetic(self) -> dict[str, Any]:
        """The keywords that the layer's config and the reference share."""
        names = ("activation", "clamp", "apply_weight_on_input")
        return {name: getattr(self, name) for name in names}


GRID = (
    Shape("dsv3", 7168, 2048, 32, 8),
    Shape("dsv4pro", 7168, 3072, 96, 6),
    Shape("qwen3", 2048, 768, 128, 8),
    Shape("mixtral", 4096, 14336, 8, 2),
    Shape("gptoss", 2880, 2880, 128, 4),
)
"""Each is one rank's share of a real model."""

TOKENS = (1, 16, 128, 512, 2048, 8192)

MODELS = (
    Shape("dsv4flash", 4096, 2048, 64, 6),
    Shape("qwen3.5", 4096, 1024, 64, 10),
    Shape("glm4.7", 5120, 1536, 40, 8),
)
"""Shares of other models, which show whether speed carries over from the grid."""

SMALL = Shape("small", 512, 256, 16, 4)
SHAPES = {shape.name: shape for shape in (*GRID, *MODELS, SMALL)}


def parse_shape(text: str) -> Shape:
    """A named shape, or `HIDDENxINTERMEDIATExEXPERTSxTOPK`."""
    if text in SHAPES:
        return SHAPES[text]
    sizes = [int(n) if n.isdecimal() and len(n) < 20 else 0 for n in text.lower().split("x")]
    if len(sizes) != 4 or 0 in sizes:
        raise MoEEpConfigError(
            f"shape {text!r} is unknown. Choose from {', '.join(SHAPES)}, or give four positive "
            "sizes as HIDDENxINTERMEDIATExEXPERTSxTOPK, such as 4096x1536x16x8."
        )
    shape = Shape(text, sizes[0], sizes[1], sizes[2], sizes[3])
    if shape.hidden % WIDTH_MULTIPLE or shape.intermediate % WIDTH_MULTIPLE:
        raise MoEEpConfigError(
            f"shape {text!r} has hidden size {shape.hidden} and intermediate size "
            f"{shape.intermediate}. Give multiples of {WIDTH_MULTIPLE}."
        )
    if shape.experts > MAX_EXPERTS or shape.top_k > min(shape.experts, MAX_TOP_K):
        raise MoEEpConfigError(
            f"shape {text!r} has top-k {shape.top_k} and {shape.experts} experts. Give up to "
            f"{MAX_EXPERTS} experts, and a top-k of at most {MAX_TOP_K} and at most their number."
        )
    return shape


@dataclass(frozen=True)
class Routing:
    """A router's decisions: int32 ids and float32 weights, both `[T, K]`."""

    ids: torch.Tensor
    weights: torch.Tensor


def uniform_routing(shape: Shape, tokens: int, seed: int = 0) -> Routing:
    """Distinct experts for each token, all equally likely. The same on every device."""
    generator = torch.Generator().manual_seed(seed)
    scores, ids = torch.rand(tokens, shape.experts, generator=generator).topk(shape.top_k)
    return Routing(ids.int(), scores.mul(4).softmax(dim=1))


def random_batch(
    shape: Shape, routing: Routing, device: torch.device, seed: int = 0
) -> MoEEpTensors:
    """Gaussian tokens with the given routing."""
    generator = torch.Generator(device).manual_seed(seed)
    x = torch.empty(len(routing.ids), shape.hidden, dtype=torch.bfloat16, device=device)
    return MoEEpTensors(
        x.normal_(generator=generator), routing.ids.to(device), routing.weights.to(device)
    )


def fleet_params(shape: Shape, max_tokens: int, layout: str) -> FleetParams:
    """`layout` is expert_major, rank_major or high_throughput."""
    params = FleetParams(shape.experts, max_tokens, shape.hidden)
    if layout == "high_throughput":
        return replace(params, algorithm=EpAlgorithm.HIGH_THROUGHPUT)
    return replace(params, layout=EpLayout[layout.upper()])


def build_layer(
    bootstrap: BootstrapConfig,
    shape: Shape,
    weights: MoEWeightPack,
    max_tokens: int,
    fleet_knobs: Sequence[AlgoKnob] = (),
    transport: str | None = None,
    layout: str = "expert_major",
    **options: Any,
) -> Layer:
    """This rank's mega layer or, with a `transport`, split layer. `options` go to its kernel."""
    options |= {"intermediate_size": shape.intermediate, "top_k": shape.top_k, **shape.arithmetic}
    params = fleet_params(shape, max_tokens, layout)
    if transport is None:
        mega = MegaConfig(AutoMegaMoeConfig(**options))
        return MoEEpMegaLayer(bootstrap, params, weights, mega, fleet_knobs=fleet_knobs)
    split = SplitConfig(transport, AutoExpertsConfig(**options))
    return MoEEpSplitLayer(bootstrap, params, weights, fleet_knobs, split)


def local_experts(shape: Shape, rank: int, world_size: int) -> range:
    """The global ids of one rank's experts."""
    if shape.experts % world_size:
        raise MoEEpConfigError(
            f"the {shape.experts} experts of {shape.name} do not divide among {world_size} ranks. "
            f"Choose a number of ranks that divides {shape.experts}."
        )
    count = shape.experts // world_size
    return range(rank * count, (rank + 1) * count)


def require_memory(what: str, needed: int, device: torch.device) -> None:
    """Refuses up front what would otherwise end in a long swap or a killed process."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]
    else:
        lines = Path("/proc/meminfo").read_text(encoding="ascii").splitlines()
        free = next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvail"))
        group_limit = Path("/sys/fs/cgroup/memory.max")
        if group_limit.exists() and (limit := group_limit.read_bytes().strip()).isdigit():
            free = min(free, int(limit))
    if needed > free:
        raise MoEEpConfigError(
            f"{what} needs at least {needed / 1e9:,.1f} GB on {device}, but {free / 1e9:,.1f} GB "
            "is free. Choose a smaller shape or fewer tokens."
        )
