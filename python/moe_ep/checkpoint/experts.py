"""Copies one rank's experts from a checkpoint into a weight pack."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from moe_ep.checkpoint.files import Checkpoint
from moe_ep.checkpoint.layouts import find_block
from moe_ep.config import BootstrapConfig, require_integer
from moe_ep.errors import MoEEpConfigError
from moe_ep.weights import MoEWeightPack

if TYPE_CHECKING:
    import torch


def load_experts(
    model: str | os.PathLike[str],
    layer: int,
    rank: int = 0,
    world_size: int = 1,
    device: torch.device | str | int = "cpu",
) -> MoEWeightPack:
    """Reads one rank's routed experts of one layer, in the format that they were saved in.

    Only the shards that hold those experts are downloaded, and only their bytes are read.

    Args:
        model: A folder or a Hugging Face hub id, with config.json and safetensors files.
        layer: The layer's number in the tensors' names.
        rank: It owns the experts from `rank * E / world_size` on.
        world_size: The number of ranks, which must divide the number of experts E.
        device: Where the torch tensors of the pack are put.

    Returns:
        A pack with its scales and biases, and with gate rows before up rows however they were
        stored. fp16 is widened to float32.

    Raises:
        MoEEpConfigError: A file or tensor is missing or damaged, the layer is dense, the format
            is not supported, or the experts do not divide among the ranks.
    """
    from moe_ep.checkpoint.reader import Reader  # It needs torch, which the package does not.

    require_integer("layer", layer, 0)
    BootstrapConfig(world_size, rank)
    target = _usable_device(device)
    checkpoint = Checkpoint(model)
    block = find_block(checkpoint, layer)
    if block.count % world_size:
        raise checkpoint.error(
            f"its {block.count} experts do not divide among world_size={world_size} ranks. "
            f"Choose a number of ranks that divides {block.count}."
        )
    share = block.count // world_size
    return Reader(checkpoint, block, range(rank * share, (rank + 1) * share)).pack(target)


def _usable_device(device: torch.device | str | int) -> torch.device:
    import torch

    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise MoEEpConfigError(
            f"device is {device!r}, which PyTorch cannot use ({str(error).splitlines()[0]}). "
            "Pass 'cpu', or a GPU that exists."
        ) from error
