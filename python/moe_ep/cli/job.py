"""Turns the arguments of `moe-ep run` into its weights and every rank's routing."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, replace

import torch

from moe_ep import MoEEpConfigError, MoEWeightPack, dequantize, load_experts, quantize
from moe_ep.bench.traces import read_traces, shape_for_trace
from moe_ep.bench.workload import (
    FORMATS,
    SHAPES,
    SMALL,
    Format,
    Routing,
    Shape,
    local_experts,
    parse_shape,
    random_weights,
    uniform_routing,
)
from moe_ep.checkpoint.files import Checkpoint
from moe_ep.checkpoint.geometry import read_geometry
from moe_ep.checkpoint.layouts import find_block, routed_tensors


@dataclass(frozen=True)
class SavedLayer:
    """A checkpoint's layer, and the format that it was saved in."""

    model: str
    layer: int
    format: str
    clamp: float | None


@dataclass(frozen=True)
class Job:
    """The same on every rank. Without `saved` the weights are random; without `trace`, routing."""

    shape: Shape
    format: Format
    tokens: list[int]
    saved: SavedLayer | None
    trace: Routing | None
    routing_name: str

    @property
    def clamp(self) -> float | None:
        """The model's limit on gate and up."""
        return self.saved.clamp if self.saved else None

    def experts(self, rank: int) -> range:
        """The global ids of a rank's experts."""
        return local_experts(self.shape, rank, len(self.tokens))

    def weights(self, rank: int, device: torch.device) -> MoEWeightPack:
        """A rank's experts, in the job's format."""
        if self.saved is None:
            return random_weights(self.shape, self.format, self.experts(rank), device)
        pack = load_experts(self.saved.model, self.saved.layer, rank, len(self.tokens), device)
        if list(pack.w2.shape[1:]) != [self.shape.hidden, self.shape.intermediate]:
            raise MoEEpConfigError(
                f"model {self.saved.model}: config.json gives hidden size {self.shape.hidden} and "
                f"intermediate size {self.shape.intermediate}, but the experts have "
                f"{pack.w2.shape[1]} and {pack.w2.shape[2]}. Correct the config."
            )
        if self.saved.format == self.format.name:
            return pack
        return quantize(pack if pack.w13_scale is None else dequantize(pack), self.format.name)

    def routing(self, rank: int) -> Routing:
        """Ranks take consecutive rows of a trace, which starts over when it runs out."""
        if self.trace is None:
            return uniform_routing(self.shape, self.tokens[rank], seed=rank)
        rows = (sum(self.tokens[:rank]) + torch.arange(self.tokens[rank])) % len(self.trace.ids)
        return Routing(self.trace.ids[rows], self.trace.weights[rows])


def plan_job(args: argparse.Namespace, ranks: int) -> Job:
    """Reads the config, index and routing file, but no weights."""
    tokens = args.tokens * ranks if len(args.tokens) == 1 else args.tokens
    if len(tokens) != ranks:
        raise MoEEpConfigError(
            f"--tokens has {len(tokens)} counts, but there are {ranks} ranks. "
            "Give one count, or one for each rank."
        )
    saved = None
    if args.model is not None:
        shape, saved = _saved_layer(args.model, args.layer)
    elif args.layer is not None:
        raise MoEEpConfigError(f"--layer is {args.layer}, but there is no --model. Give one.")
    else:
        shape = SMALL if args.shape is None else parse_shape(args.shape)
    name, trace = _trace(args)
    if trace is not None:
        if shape in SHAPES.values():
            shape = shape_for_trace(shape, trace)
        elif (highest := int(trace.ids.max())) >= shape.experts:
            raise MoEEpConfigError(
                f"trace {name} routes to expert {highest}, but {shape.name} has {shape.experts} "
                f"experts. Give routing with ids below {shape.experts}."
            )
        shape = replace(shape, top_k=trace.ids.shape[1])
        if sum(tokens) > len(trace.ids):
            name += f", its {len(trace.ids)} tokens repeated"
    local_experts(shape, 0, ranks)
    weight_format = FORMATS[args.format or (saved.format if saved else "bf16")]
    return Job(shape, weight_format, tokens, saved, trace, name)


def _saved_layer(model: str, layer: int | None) -> tuple[Shape, SavedLayer]:
    checkpoint = Checkpoint(model)
    if layer is None:
        layer = min(routed_tensors(checkpoint))
    block = find_block(checkpoint, layer)
    sizes = read_geometry(checkpoint)
    name = f"{model} layer {layer}"
    shape = Shape(name, sizes.hidden, sizes.intermediate, sizes.experts, sizes.top_k)
    if shape.top_k > shape.experts:
        raise checkpoint.error(
            f"config.json gives top-k {shape.top_k} but {shape.experts} experts. Correct it."
        )
    return shape, SavedLayer(model, layer, block.encoding.format, sizes.clamp)


def _trace(args: argparse.Namespace) -> tuple[str, Routing | None]:
    if args.routing is None:
        if args.trace is not None:
            raise MoEEpConfigError(f"--trace is {args.trace}, but there is no --routing. Give one.")
        return "uniform", None
    traces = read_traces(args.routing)
    name = next(iter(traces)) if args.trace is None else args.trace
    if name not in traces:
        raise MoEEpConfigError(
            f"--trace is {name!r}, which {args.routing} lacks. Choose from {', '.join(traces)}."
        )
    return name, traces[name]
