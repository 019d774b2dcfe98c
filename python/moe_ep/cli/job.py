"""Turns the arguments of `moe-ep run` into its weights and every rank's routing."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, replace

import torch

from moe_ep import Formula, MoEEpConfigError, MoEWeightPack, load_experts, quantize
from moe_ep.checkpoint.families import find_family
from moe_ep.checkpoint.files import Checkpoint
from moe_ep.checkpoint.layouts import find_block, routed_tensors
from moe_ep.checkpoint.model_config import read_model_config
from moe_ep.checkpoint.reader import Reader
from moe_ep.checkpoint.settings import Settings
from moe_ep.planning.models import names_checkpoint, open_model
from moe_ep.workload.formats import FORMATS, Format, random_weights
from moe_ep.workload.shapes import (
    SHAPES,
    SMALL,
    Routing,
    Shape,
    local_experts,
    parse_shape,
    uniform_routing,
)
from moe_ep.workload.traces import read_traces, shape_for_trace


@dataclass(frozen=True)
class SavedLayer:
    """A checkpoint's layer, the format that it was saved in, and an unknown family's formula."""

    model: str
    layer: int
    format: str
    formula: Formula | None


@dataclass(frozen=True)
class Job:
    """The same on every rank. Without `saved` the weights are random; without `trace`, routing."""

    shape: Shape
    format: Format
    tokens: list[int]
    saved: SavedLayer | None
    trace: Routing | None
    routing_name: str

    def experts(self, rank: int) -> range:
        """The global ids of a rank's experts."""
        return local_experts(self.shape, rank, len(self.tokens))

    def weights(self, rank: int, device: torch.device) -> MoEWeightPack:
        """A rank's experts, in the job's format."""
        if self.saved is None:
            return random_weights(self.shape, self.format, self.experts(rank), device)
        saved = self.saved
        pack = load_experts(
            saved.model, saved.layer, rank, len(self.tokens), device, formula=saved.formula
        )
        pack = replace(pack, formula=Formula(**self.shape.arithmetic))
        if self.saved.format == self.format.weights:
            return pack
        group_size = self.format.group[1] if self.format.weights == "int4" else None
        return quantize(pack, self.format.weights, group_size=group_size)

    def routing(self, rank: int) -> Routing:
        """Ranks take consecutive rows of a trace, which starts over when it runs out."""
        if self.trace is None:
            return uniform_routing(self.shape, self.tokens[rank], seed=rank)
        rows = (sum(self.tokens[:rank]) + torch.arange(self.tokens[rank])) % len(self.trace.ids)
        return Routing(self.trace.ids[rows], self.trace.weights[rows])


def read_job(args: argparse.Namespace, ranks: int) -> Job:
    """Reads the config, the index, one expert's headers and the routing file, but no weights."""
    tokens = args.tokens * ranks if len(args.tokens) == 1 else args.tokens
    if len(tokens) != ranks:
        raise MoEEpConfigError(
            f"--tokens has {len(tokens)} counts, but there are {ranks} ranks. "
            "Give one count, or one for each rank."
        )
    saved, weight_format = None, FORMATS[args.format or "bf16"]
    if args.model is not None and names_checkpoint(args.model):
        shape, saved = _saved_layer(args)
        weight_format = FORMATS[args.format or saved.format]
    elif args.layer is not None:
        raise MoEEpConfigError(
            f"--layer is {args.layer}, but there is no --model with weights. Give a folder or a "
            "hub id."
        )
    elif args.model is not None:
        model = open_model(args.model, args.format)
        shape, weight_format = model.shape, model.format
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
    shape = _with_options(shape, args)
    local_experts(shape, 0, ranks)
    return Job(shape, weight_format, tokens, saved, trace, name)


def _with_options(shape: Shape, args: argparse.Namespace) -> Shape:
    given = {name: getattr(args, name) for name in shape.arithmetic}
    return replace(shape, **{name: value for name, value in given.items() if value is not None})


def _saved_layer(args: argparse.Namespace) -> tuple[Shape, SavedLayer]:
    checkpoint = Checkpoint(args.model)
    layer = min(routed_tensors(checkpoint)) if args.layer is None else args.layer
    block = find_block(checkpoint, layer)
    formula = _stated_formula(checkpoint, args)
    config = read_model_config(checkpoint, layer, formula)
    shape = Shape.of(f"{args.model} layer {layer}", config)
    activation = args.activation or config.activation
    if (activation == "relu2") != (block.layout.parts == 1):
        raise checkpoint.error(
            f"its experts have {'no' if block.layout.parts == 1 else 'a'} gate, which does not fit "
            f"the activation {activation}. Correct the config or --activation."
        )
    stored = Reader(checkpoint, block, range(1))
    if (stored.hidden, stored.intermediate) != (shape.hidden, shape.intermediate):
        raise checkpoint.error(
            f"config.json gives hidden size {shape.hidden} and intermediate size "
            f"{shape.intermediate}, but the experts have {stored.hidden} and "
            f"{stored.intermediate}. Correct the config."
        )
    return shape, SavedLayer(args.model, layer, stored.format, formula)


def _stated_formula(checkpoint: Checkpoint, args: argparse.Namespace) -> Formula | None:
    """For a model of an unknown family, the options are the whole formula."""
    if args.activation is None or find_family(Settings(checkpoint)) is not None:
        return None
    return Formula(args.activation, args.clamp, bool(args.apply_weight_on_input))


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
