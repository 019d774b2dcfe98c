"""What a peer is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from moe_ep import MoEEpTensors, MoEWeightPack
from moe_ep.bench.timing import Call
from moe_ep.workload.formats import Format
from moe_ep.workload.shapes import Shape

Prepare = Callable[[MoEEpTensors], dict[str, Call]]
"""Sizes buffers for a batch, untimed. Returns the whole forward under each setting worth trying."""

BLOCK = 128


@dataclass(frozen=True)
class Problem:
    """One layer, and the token counts that it will be called with."""

    shape: Shape
    format: Format
    weights: MoEWeightPack
    tokens: tuple[int, ...]

    def in_whole_blocks(self, hidden_multiple: int = BLOCK) -> Problem:
        """The same function with sizes padded to multiples of 128, as a server pads them.

        Padded columns meet zero inputs, and padded rows give zero outputs.
        """
        old = self.shape
        hidden = old.hidden + -old.hidden % hidden_multiple
        shape = replace(
            old, hidden=hidden, intermediate=old.intermediate + -old.intermediate % BLOCK
        )
        if shape == old:
            return self
        tensors = {}
        for name, (size, _) in self.format.expert_tensors(shape).items():
            tensor = getattr(self.weights, name)
            if tensor.shape[1:] != size:
                parts = 2 if name.startswith("w13") else 1
                source = tensor.view(torch.uint8).unflatten(1, (parts, -1))
                # A power-of-two scale has no zero, and a tiny one would widen the scales' range.
                exponents = name.endswith("_scale") and tensor.dtype == torch.uint8
                padded = source.new_zeros(
                    len(tensor), parts, size[0] // parts, size[1] * tensor.itemsize
                )
                if exponents:
                    padded.fill_(source.max())
                padded[:, :, : source.shape[2], : source.shape[3]] = source
                tensors[name] = padded.flatten(1, 2).view(tensor.dtype)
        return replace(self, shape=shape, weights=replace(self.weights, **tensors))
