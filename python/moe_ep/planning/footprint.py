"""How many MoE layers a model has, and what its other weights take."""

from __future__ import annotations

import json
import re
import statistics
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from moe_ep.checkpoint.layouts import routed_tensors
from moe_ep.checkpoint.settings import Settings
from moe_ep.core.torch_support import torch
from moe_ep.planning.outline import Outline

_LAYER = re.compile(r"\blayers\.(\d{1,9})\.")
_PREDICTION_HEAD = re.compile(r"\bmtp(_layers)?\b")
_ROUTED = re.compile(r"(.*)\.(experts|block_sparse_moe\.(in|out)put_linear)\.")


@dataclass(frozen=True)
class Footprint:
    """What a model needs beside one layer's routed experts.

    Attributes:
        layers: Its MoE layers.
        other_gb: Its other weights, which every GPU holds. None if they could not be counted.
        uneven_gb: What all routed experts take beyond `layers` times the typical layer's.
    """

    layers: int = 1
    other_gb: float | None = 0.0
    uneven_gb: float = 0.0


def read_footprint(outline: Outline) -> Footprint:
    """From the tensors' headers if there are any, and else from the config."""
    if not outline.has_headers:
        return _from_config(outline)
    routed = _routed_names(outline)
    sizes = [sum(map(outline.bytes_of, names)) for names in routed.values()]
    depth = _depth(outline)
    total = sum(
        outline.bytes_of(name)
        for name in outline.tensor_files
        if not _PREDICTION_HEAD.search(name)
        and not (depth and (layer := _LAYER.search(name)) and int(layer[1]) >= depth)
    )
    uneven = sum(sizes) - len(sizes) * statistics.median_high(sizes)
    return Footprint(len(sizes), (total - sum(sizes)) / 1e9, uneven / 1e9)


def typical_layer(outline: Outline) -> int:
    """The MoE layer of median size. Quantisers often leave the first or the last as it was."""
    sizes = {n: sum(map(outline.bytes_of, names)) for n, names in _routed_names(outline).items()}
    median = statistics.median_high(sizes.values())
    return min(layer for layer, size in sizes.items() if size == median)


def _depth(outline: Outline) -> int | None:
    depth = Settings(outline).whole("num_hidden_layers")
    return depth if type(depth) is int and depth > 0 else None


def _routed_names(outline: Outline) -> dict[int, list[str]]:
    """By layer. Those past the config's last are the multi-token prediction head's."""
    depth, layers = _depth(outline), routed_tensors(outline)
    if depth and min(layers) >= depth:
        raise outline.error(f"config.json gives {depth} layers, and none has experts. Correct it.")
    return {
        layer: [block + member for block, members in blocks.items() for member in members]
        for layer, blocks in layers.items()
        if not depth or layer < depth
    }


def _from_config(outline: Outline) -> Footprint:
    settings, depth = Settings(outline), _depth(outline) or 1
    if depth > 1000:
        raise outline.error(f"config.json gives {depth} layers. Give a model with up to 1000.")
    quantization = settings.whole("quantization_config")
    in_fp8 = isinstance(quantization, dict) and quantization.get("quant_method") == "fp8"
    blocks, other = set(), 0
    for name, parameter in _parameters(outline.config):
        if routed := _ROUTED.match(name):
            blocks.add(routed[1])
        else:
            is_narrow = in_fp8 and _LAYER.search(name) and parameter.dim() > 1
            other += parameter.numel() * (1 if is_narrow else 2)
    if blocks:
        return Footprint(len(blocks), other / 1e9)
    dense = settings.whole("first_k_dense_replace")
    return Footprint(depth - dense if dense in range(depth) else depth, None)


def _parameters(config: dict[str, Any]) -> list[tuple[str, Any]]:
    """Those of transformers' own class, without storage. Empty if it cannot build the model."""
    # transformers writes an infinite setting as an object.
    config = json.loads(
        json.dumps(config), object_hook=lambda o: float(o["__float__"]) if "__float__" in o else o
    )
    # A config may name kernels on the hub, which building the model would fetch.
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    try:
        name = config["architectures"][0]
        kind = getattr(import_module("transformers"), name)
        with torch.device("meta"):
            return list(kind(kind.config_class.from_dict(config, **plain)).named_parameters())
    except Exception:  # The plan then says what it has not counted.
        return []
