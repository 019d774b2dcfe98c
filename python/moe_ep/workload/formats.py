"""The formats that the commands run: their sizes in a checkpoint, and realistic random weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from moe_ep import MoEWeightPack
from moe_ep.reference import E2M1_VALUES
from moe_ep.workload.shapes import Shape

_POOL_VALUES = 1 << 18
_POOL_MAX_GROUP = 1 << 14
_E4M3 = torch.float8_e4m3fn
_WHOLE = 1 << 30  # More rows or columns than any matrix has.

# From groups of values, and each group's largest magnitude, to code bytes and stored scales.
_Quantizer = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
_Filler = Callable[[torch.Tensor, torch.Generator], object]


def _e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-448, 448).to(_E4M3).view(torch.uint8)


def _pairs(nibbles: torch.Tensor) -> torch.Tensor:
    return (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).to(torch.uint8)


def _e2m1(values: torch.Tensor) -> torch.Tensor:
    distances = values.abs()[..., None] - values.new_tensor(E2M1_VALUES[:8])
    return _pairs(distances.abs().argmin(dim=-1) + 8 * (values < 0))


def _int4(values: torch.Tensor) -> torch.Tensor:
    return _pairs(values.round().clamp(-8, 7) + 8)


def _int8(values: torch.Tensor) -> torch.Tensor:
    return values.round().to(torch.int8).view(torch.uint8)


def _linear(encode: Callable[[torch.Tensor], torch.Tensor], top: float) -> _Quantizer:
    return lambda values, largest: (encode(values * (top / largest)), largest / top)


def _power_of_two(encode: Callable[[torch.Tensor], torch.Tensor], top: float) -> _Quantizer:
    def quantize(values: torch.Tensor, largest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        exponents = (largest / top).log2().ceil()
        return encode(values / exponents.exp2()), exponents + 127

    return quantize


@dataclass(frozen=True)
class Format:
    """A weight format as checkpoints store it, and the type of the activations that it meets."""

    name: str
    weights: str
    activations: str
    dtype: torch.dtype = torch.bfloat16
    codes_per_item: int = 1
    scale_dtype: torch.dtype | None = None
    group: tuple[int, int] = (1, 1)  # The rows and columns that share a scale.
    quantizer: _Quantizer | None = None
    global_scale: bool = False
    zero_points: bool = False
    like: str | None = None  # The format whose rate of products a plan takes for it.

    @property
    def activation_option(self) -> str:
        """The `activation_format` of a layer that may choose, unless the name does."""
        return self.activations if self.name.endswith(("_fp8", "_bf16")) else "auto"

    def label(self, shape: Shape) -> str:
        """The name that results go by."""
        return self.name if shape.activation == "swiglu" else f"{self.name}+{shape.activation}"

    def expert_tensors(self, shape: Shape) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The size and type of one expert's part of each field of a pack."""
        tensors: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        for name, parts, rows, columns in shape.matrices:
            per_part = (parts,) if parts > 1 else ()
            tensors[name] = (parts * rows, columns // self.codes_per_item), self.dtype
            if self.scale_dtype is not None:
                size = parts * math.ceil(rows / self.group[0]), math.ceil(columns / self.group[1])
                whole = self.group[0] == _WHOLE
                tensors[f"{name}_scale"] = per_part if whole else size, self.scale_dtype
                if self.zero_points:
                    tensors[f"{name}_zero_point"] = size, torch.uint8
            if self.global_scale:
                tensors[f"{name}_global_scale"] = per_part, torch.float32
            if shape.activation == "swiglu_oai":  # As in gpt-oss.
                tensors[f"{name}_bias"] = (parts * rows,), torch.bfloat16
        return tensors

    def expert_bytes(self, shape: Shape) -> int:
        """Codes, scales and biases of one expert, and its zero points at 4 bits each."""
        return sum(
            math.prod(size) * dtype.itemsize // (2 if name.endswith("_zero_point") else 1)
            for name, (size, dtype) in self.expert_tensors(shape).items()
        )


_U8, _F32 = torch.uint8, torch.float32
_MXFP4 = Format("mxfp4", "mxfp4", "bf16", _U8, 2, _U8, (1, 32), _power_of_two(_e2m1, 6))
_INT4 = Format("int4", "int4", "bf16", torch.int32, 8, torch.bfloat16, (1, 32), _linear(_int4, 7.5))
_FP8 = Format("fp8_block", "fp8_block", "fp8", _E4M3, 1, _F32, (128, 128), _linear(_e4m3, 448))
_BY_ROW = replace(
    _FP8, name="fp8_channel", weights="fp8_channel", group=(1, _WHOLE), like="fp8_block"
)
_INT8 = replace(_INT4, name="int8", weights="int8", dtype=torch.int8, codes_per_item=1, like="int4")
FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        Format("bf16", "bf16", "bf16"),
        _FP8,
        replace(_FP8, name="fp8_tensor", weights="fp8_tensor", group=(_WHOLE, _WHOLE)),
        Format("mxfp8", "mxfp8", "fp8", _E4M3, 1, _U8, (1, 32), _power_of_two(_e4m3, 448)),
        replace(_MXFP4, name="mxfp4_fp8", activations="fp8"),
        _MXFP4,
        Format("nvfp4", "nvfp4", "bf16", _U8, 2, _E4M3, (1, 16), _linear(_e2m1, 6), True),
        _INT4,
        replace(_INT4, name="int4_fp8", activations="fp8", group=(1, 128)),
        _BY_ROW,
        replace(_BY_ROW, name="fp8_channel_bf16", activations="bf16", like="int4"),
        replace(_INT4, name="int4_zeros", group=(1, 128), zero_points=True, like="int4"),
        replace(_INT8, group=(1, 128), quantizer=_linear(_int8, 127)),
        Format("bf16_12bit", "bf16_12bit", "bf16", like="bf16"),
    )
}


def random_weights(
    shape: Shape, weight_format: Format, experts: range, device: torch.device
) -> MoEWeightPack:
    """Gaussian experts that keep activations near unit size. Each is seeded by its global id."""
    tensors: dict[str, Any] = {
        name: torch.empty(len(experts), *size, dtype=dtype, device=device)
        for name, (size, dtype) in weight_format.expert_tensors(shape).items()
    }
    fillers: dict[str, _Filler] = {}
    for name, _, _, columns in shape.matrices:
        made = _fillers(weight_format, columns**-0.5, device)
        fillers |= {name + suffix: fill for suffix, fill in made.items()}
    generator = torch.Generator(device)
    for index, expert in enumerate(experts):
        generator.manual_seed(1_000_000 + expert)
        for name, tensor in tensors.items():
            fillers[name](tensor[index], generator)
    return MoEWeightPack(**tensors, format=weight_format.weights)


def _fillers(weight_format: Format, deviation: float, device: torch.device) -> dict[str, _Filler]:
    """How to fill each tensor of a matrix, by the suffix of its name.

    Codes, eight bytes at a time, and scales are drawn from a small quantised sample. They have a
    real quantiser's distribution, which sets the card's power draw, at the cost of a copy.
    """
    fillers: dict[str, _Filler] = {"_bias": lambda out, g: out.normal_(0, 0.25, generator=g)}
    if weight_format.quantizer is None:
        return fillers | {"": lambda out, g: out.normal_(0, deviation, generator=g)}
    group = min(math.prod(weight_format.group), _POOL_MAX_GROUP)
    generator = torch.Generator(device).manual_seed(0)
    values = torch.empty(_POOL_VALUES // group, group, device=device)
    values.normal_(0, deviation, generator=generator)
    # Groups differ in size, so that a scale in the wrong place fails the check.
    values *= values.new_empty(len(values), 1).uniform_(0.5, 1.5, generator=generator)
    codes, scales = weight_format.quantizer(values, values.abs().amax(dim=1, keepdim=True))
    if weight_format.global_scale:
        factor = float(scales.max()) / 448
        scales = (scales / factor).clamp(max=448)
        fillers["_global_scale"] = lambda out, g: out.uniform_(0.75, 1.25, generator=g).mul_(factor)

    def draw(pool: torch.Tensor, out: torch.Tensor, generator: torch.Generator) -> None:
        picks = torch.randint(len(pool), out.shape, generator=generator, device=device)
        out.copy_(pool.take(picks))

    words = codes.flatten().view(torch.int64)
    fillers[""] = lambda out, g: draw(words, out.view(torch.int64), g)
    fillers["_zero_point"] = lambda out, g: out.random_(6, 10, generator=g)
    fillers["_scale"] = partial(draw, scales.flatten())
    return fillers
