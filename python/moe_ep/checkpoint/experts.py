"""Copies one rank's experts from a checkpoint into a weight pack."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING

from moe_ep.checkpoint.files import Checkpoint
from moe_ep.checkpoint.geometry import EXPERT_COUNT_KEYS, read_size
from moe_ep.checkpoint.layouts import Block, find_block
from moe_ep.config import BootstrapConfig, require_integer
from moe_ep.errors import MoEEpConfigError
from moe_ep.weights import MoEWeightPack

if TYPE_CHECKING:
    import torch

_SCALE_DTYPES = ("F32", "BF16", "F16", "F8_E8M0")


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
        A pack with gate rows before up rows. fp16 weights are widened to float32.

    Raises:
        MoEEpConfigError: A file or tensor is missing or damaged, the layer is dense, the format
            is not supported, or the experts do not divide among the ranks.
    """
    require_integer("layer", layer, 0)
    BootstrapConfig(world_size, rank)
    target = _usable_device(device)
    checkpoint = Checkpoint(model)
    block = find_block(checkpoint, layer)
    count = _expert_count(checkpoint, block)
    if count % world_size:
        raise checkpoint.error(
            f"its {count} experts do not divide among world_size={world_size} ranks. "
            f"Choose a number of ranks that divides {count}."
        )
    share = count // world_size
    return _Reader(checkpoint, block, range(rank * share, (rank + 1) * share), count, target).pack()


def _usable_device(device: torch.device | str | int) -> torch.device:
    import torch

    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise MoEEpConfigError(
            f"device is {device!r}, which PyTorch cannot use ({str(error).splitlines()[0]}). "
            "Pass 'cpu', or a GPU that exists."
        ) from error


def _expert_count(checkpoint: Checkpoint, block: Block) -> int:
    if checkpoint.setting(*EXPERT_COUNT_KEYS) is None:
        return block.count or int(checkpoint.tensor(block.prefix + block.layout.w2).get_shape()[0])
    count = read_size(checkpoint, *EXPERT_COUNT_KEYS)
    if block.count not in (None, count):
        raise checkpoint.error(
            f"config.json says {count} experts, but {block.prefix}experts has {block.count}. "
            "Correct the config, or download the model again."
        )
    return count


class _Reader:
    """Checks every tensor's shape and dtype against the first's, and copies expert by expert."""

    def __init__(
        self, checkpoint: Checkpoint, block: Block, experts: range, count: int, device: torch.device
    ) -> None:
        self._checkpoint = checkpoint
        self._block = block
        self._experts = experts
        self._device = device
        self._stack = [count] if block.layout.stacked else []
        gate, down = (self._shape(name) for name in (block.layout.w13[0], block.layout.w2))
        # [H, 2I] beside [I, H] cannot be mistaken for [2I, H] beside [H, I].
        self._transposed = block.layout.stacked and gate == [down[1], 2 * down[0]]
        self._hidden, self._width = reversed(down) if self._transposed else down

    def pack(self) -> MoEWeightPack:
        import torch

        layout, encoding = self._block.layout, self._block.encoding
        first = self._name(layout.w2, self._experts[0])
        stored = self._checkpoint.tensor(first).get_dtype()
        if stored not in encoding.dtypes:
            scales = "block scales" if encoding.scale_suffix else "no scales"
            raise self._checkpoint.error(
                f"{first} is {stored} with {scales}, which is not supported. "
                f"Use a checkpoint that holds it as {' or '.join(encoding.dtypes)}."
            )
        dtype = getattr(torch, encoding.dtypes[stored])
        rows = 2 * self._width // len(layout.w13)
        w13 = self._read(layout.w13, [rows, self._hidden], (stored,), dtype)
        w2 = self._read((layout.w2,), [self._hidden, self._width], (stored,), dtype)
        if encoding.scale_suffix is None:
            return MoEWeightPack(w13, w2)

        def scales_of(matrices: tuple[str, ...], shape: list[int]) -> torch.Tensor:
            names = tuple(f"{name}{encoding.scale_suffix}" for name in matrices)
            return self._read(names, shape, _SCALE_DTYPES, torch.float32)

        hidden, width, rows = (
            math.ceil(size / encoding.block) for size in (self._hidden, self._width, rows)
        )
        # A fused tensor is blocked either as a whole or as gate and up apart. A pack takes both.
        if len(layout.w13) == 1:
            if rows == 2 * width and self._width % encoding.block:
                raise self._checkpoint.error(
                    f"at intermediate size {self._width}, the scales of {layout.w13[0]} could "
                    "belong to blocks of the whole matrix or of gate and up apart. "
                    "Use a checkpoint that stores gate and up as separate tensors."
                )
            shape = self._shape(layout.w13[0] + encoding.scale_suffix)
            rows = 2 * width if shape[self._transposed] == 2 * width else rows
        return MoEWeightPack(
            w13, w2, scales_of(layout.w13, [rows, hidden]), scales_of((layout.w2,), [hidden, width])
        )

    def _name(self, template: str, expert: int) -> str:
        return self._block.prefix + template.format(expert)

    def _shape(self, template: str) -> list[int]:
        """Of this rank's first expert's matrix, as stored."""
        name = self._name(template, self._experts[0])
        shape: list[int] = self._checkpoint.tensor(name).get_shape()
        if len(shape) != len(self._stack) + 2 or shape[:-2] != self._stack:
            raise self._mismatch(name, shape, [*self._stack, "rows", "columns"])
        return shape[-2:]

    def _mismatch(self, name: str, found: object, expected: object) -> MoEEpConfigError:
        return self._checkpoint.error(
            f"{name} is {found}, but the config and the layer's other tensors call for {expected}. "
            "Download or save the model again."
        )

    def _read(
        self,
        templates: tuple[str, ...],
        shape: list[int],
        stored_dtypes: tuple[str, ...],
        dtype: torch.dtype,
    ) -> torch.Tensor:
        """For each expert, the named matrices of `shape`, one below the other."""
        import torch

        size = (len(self._experts), len(templates), *shape)
        out = torch.empty(size, dtype=dtype, device=self._device)
        stored_shape = self._stack + (shape[::-1] if self._transposed else shape)
        for index, expert in enumerate(self._experts):
            for part, template in enumerate(templates):
                name = self._name(template, expert)
                tensor = self._checkpoint.tensor(name)
                if tensor.get_shape() != stored_shape:
                    raise self._mismatch(name, tensor.get_shape(), stored_shape)
                if tensor.get_dtype() not in stored_dtypes:
                    raise self._mismatch(name, tensor.get_dtype(), " or ".join(stored_dtypes))
                matrix = tensor[expert] if self._stack else tensor[:]
                out[index, part] = matrix.T if self._transposed else matrix
        return out.flatten(1, 2)
