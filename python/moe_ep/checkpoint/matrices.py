"""w13 or w2 of a rank's experts as they were saved, and in the format of their pack."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from moe_ep.checkpoint.encodings import Encoding
from moe_ep.checkpoint.integers import unpack
from moe_ep.formats import quantize
from moe_ep.weights import MoEWeightPack

_FIELDS = {
    "codes": "",
    "scale": "_scale",
    "global_scale": "_global_scale",
    "zeros": "_zero_point",
    "bias": "_bias",
}


@dataclass(frozen=True)
class Matrices:
    """The tensors lie as in a pack, but integers have the groups of their encoding."""

    name: str
    encoding: Encoding
    columns: int
    codes: torch.Tensor
    scale: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    zeros: torch.Tensor | None = None  # Unsigned, in INT8 too. None if they are in the middle.
    groups: torch.Tensor | None = None  # [L, stems, columns]: each one's, if they are out of order.

    def fields(self, format: str, blank: MoEWeightPack) -> dict[str, torch.Tensor]:
        """Those of a pack in `format`. `blank` is one expert of zeros."""
        held = self._as(format, blank)
        found = {self.name + suffix: getattr(held, field) for field, suffix in _FIELDS.items()}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def _as(self, format: str, blank: MoEWeightPack) -> Matrices:
        if format == self.encoding.format:
            return self._regrouped() if self.encoding.is_integer else self
        dtype = torch.int8 if format == "int8" else torch.bfloat16
        codes = self.codes.new_empty(*self.codes.shape[:2], self.columns, dtype=dtype)
        if not self.encoding.is_integer:
            fp8 = self.codes.dtype if self.codes.is_floating_point() else None
            blank = quantize(blank, self.encoding.format, dtype=fp8, global_scale=False)
        for expert, out in enumerate(codes):
            if format == "int8":
                out.copy_(self._integers(expert))
            elif self.encoding.is_integer:
                assert self.scale is not None
                out.copy_(self._integers(expert) * self._spread(self.scale, expert).float())
            else:
                own = replace(self, bias=None).fields(self.encoding.format, blank)
                pack = replace(blank, **{name: t[expert, None] for name, t in own.items()})  # type: ignore[arg-type]
                out.copy_(getattr(quantize(pack, "bf16"), self.name)[0])
        scale = self._regrouped().scale if format == "int8" else None
        return Matrices(self.name, self.encoding, self.columns, codes, scale, bias=self.bias)

    def _regrouped(self) -> Matrices:
        """Repeats each scale and zero point for every group of the pack that its own covers."""
        stored, held = self.encoding.group[1], self.encoding.pack_group
        if stored == held or self.scale is None:
            return self
        own = [group * held // stored for group in range(math.ceil(self.columns / held))]
        zeros = None if self.zeros is None else self.zeros[..., own]
        return replace(self, scale=self.scale[..., own], zeros=zeros)

    def _integers(self, expert: int) -> torch.Tensor:
        """The codes less their zero points."""
        codes = self.codes[expert]
        middle = 128 if self.encoding.format == "int8" else 8
        unsigned = codes.short() + middle if middle == 128 else unpack(codes, 8).short()
        return unsigned - (middle if self.zeros is None else self._spread(self.zeros, expert))

    def _spread(self, by_group: torch.Tensor, expert: int) -> torch.Tensor:
        """One of the expert's scales or zero points for each code."""
        own = by_group[expert]
        if self.groups is None:
            return own[:, torch.arange(self.columns, device=own.device) // self.encoding.group[1]]
        parts = zip(own.chunk(len(self.groups[expert])), self.groups[expert], strict=True)
        return torch.cat([part[:, groups] for part, groups in parts])
