"""How checkpoints encode a matrix. A new format is a row here."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

WHOLE = 1 << 40  # More rows or columns than any matrix has.

# From safetensors' name of a dtype to torch's name of what a pack holds it as. A pack cannot hold
# fp16 weights or biases; fp32 holds them exactly.
VALUES = {"BF16": "bfloat16", "F32": "float32", "F16": "float32"}
FACTORS = dict.fromkeys(("F32", "BF16", "F16"), "float32")
WORDS = {"I32": "int32"}
_FP8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_BYTES = {"U8": "uint8", "I8": "uint8"}
_E8M0 = {"U8": "uint8", "F8_E8M0": "uint8"}
_INTEGER_SCALES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_INTEGER_GROUPS = (128, 32, 64, WHOLE, 256)


@dataclass(frozen=True)
class Encoding:
    """A weight format on disk. `format` is that of the pack that it becomes."""

    format: str
    codes: dict[str, str]
    codes_per_item: int = 1
    scales: dict[str, str] = field(default_factory=dict)
    group: tuple[int, int] = (1, 1)  # The rows and columns that share a scale.
    signed: bool = False  # INT4 codes are two's complement, two to a byte.

    @property
    def is_integer(self) -> bool:
        """Only integers have zero points, and a choice of groups."""
        return self.format in ("int4", "int8")

    @property
    def pack_group(self) -> int:
        """The columns under one scale in the pack. Groups of 256 repeat their scales."""
        return 128 if self.group[1] == 256 else self.group[1]

    def scale_shape(self, rows: int, columns: int) -> list[int]:
        """Of one matrix's scales. A last group may be partial."""
        return [math.ceil(rows / self.group[0]), math.ceil(columns / self.group[1])]


# Its dtypes do not tell it from FP4, so it is read only where the config names it.
W4AFP8 = Encoding("int4", {"I8": "uint8"}, 2, _INTEGER_SCALES, (1, 128), signed=True)

# A matrix has the first encoding that fits its dtypes and shapes.
ENCODINGS = (
    Encoding("bf16", VALUES),
    Encoding("fp8_block", _FP8, 1, FACTORS | dict.fromkeys(_E8M0, "float32"), (128, 128)),
    Encoding("fp8_tensor", _FP8, 1, FACTORS, (WHOLE, WHOLE)),
    Encoding("mxfp8", _FP8, 1, _E8M0, (1, 32)),
    Encoding("mxfp4", _BYTES, 2, _E8M0, (1, 32)),
    Encoding("nvfp4", _BYTES, 2, {"F8_E4M3": "float8_e4m3fn"}, (1, 16)),
    Encoding("fp8_channel", _FP8, 1, FACTORS, (1, WHOLE)),
    *(Encoding("int4", WORDS, 8, _INTEGER_SCALES, (1, g)) for g in _INTEGER_GROUPS),
    *(Encoding("int8", WORDS, 4, _INTEGER_SCALES, (1, g)) for g in _INTEGER_GROUPS),
    *(Encoding("int8", {"I8": "int8"}, 1, _INTEGER_SCALES, (1, g)) for g in _INTEGER_GROUPS),
)

SUPPORTED = (
    "Use a checkpoint in bf16, fp16, fp32, FP8 (scaled by 128x128 block, row or tensor), MXFP8, "
    "MXFP4, NVFP4, or INT4 or INT8 (compressed-tensors, GPTQ, AWQ or W4AFP8) in groups of 32, 64, "
    "128 or 256 columns or whole rows."
)
