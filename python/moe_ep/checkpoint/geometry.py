"""Tells a layer's sizes and encodings from its tensors' dtypes and shapes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product

from moe_ep.checkpoint.encodings import (
    ENCODINGS,
    SUPPORTED,
    VALUES,
    W4AFP8,
    WHOLE,
    Encoding,
)
from moe_ep.checkpoint.files import Checkpoint
from moe_ep.checkpoint.layouts import (
    CODES,
    EMPTY,
    GLOBAL_SCALE,
    GPTQ,
    GROUP_INDEX,
    SCALE,
    ZEROS,
    Block,
    mixed_formats,
)
from moe_ep.checkpoint.quantization import Quantization
from moe_ep.errors import MoEEpConfigError

_BLOCK = 128
_MX_GROUP = 32
_LEAST_INT8_GROUP = 64

Stems = tuple[str, ...]


def squeezed(shape: list[int]) -> list[int]:
    """Writers disagree on axes of size one: a scalar may be [], [1] or [1, 1]."""
    return [size for size in shape if size != 1]


@dataclass(eq=False)
class Geometry:
    """Takes sizes and encodings from the first of `experts`. It reads headers, and no weights.

    Attributes:
        encodings: Of `w13` and of `w2`.
        format: That of their pack.
        why_wider: Why that is not the format that they were saved in, or empty.
    """

    checkpoint: Checkpoint
    block: Block
    experts: Sequence[int]
    ignore_keys: Collection[str] = ()

    def __post_init__(self) -> None:
        block = self.block
        self.stack = [block.count] if block.layout.stacked else []
        self.w13, self.w2 = self.sides = block.layout.w13, (block.layout.w2,)
        scaled = any(SCALE in self.suffixes(stems) for stems in self.sides)
        self.quantization = Quantization(self.checkpoint, scaled, self.ignore_keys)
        self.present = [expert for expert in self.experts if expert != EMPTY] or [0]
        fitting = {}
        for stems in reversed(self.sides):
            self._check_gptq(stems)
            self._refuse_mixed_dtypes(stems)
            fitting[stems] = self._choose_by_dtypes(stems)
        self.encodings = self._choose_by_scale_shape(self._find_sizes(fitting))
        for stems in self.encodings:
            self._check_other_tensors(stems)
            self._check_stated_groups(self.encodings[stems])
        self.format, self.why_wider = self._common_format()

    def suffixes(self, stems: Stems) -> dict[str, str]:
        """By the kinds of tensor that these matrices have."""
        return self.block.suffixes[stems[0]]

    def is_transposed(self, stems: Stems) -> bool:
        """Whether their tensors have a row for each column."""
        return self._is_stack_transposed or self.suffixes(stems)[CODES] == GPTQ

    def is_awq(self, stems: Stems) -> bool:
        """AWQ names its tensors as GPTQ does, but a word holds eight rows."""
        config = self.quantization
        return self.suffixes(stems)[CODES] == GPTQ and (
            config.says("quant_method", "awq")
            or config.says("packing_format", "auto_round:auto_awq")
        )

    def first(self, stems: Stems, role: str) -> str:
        """The name of this tensor of the first expert."""
        return self.block.name(stems[0], role, self.present[0])

    def dtype(self, stems: Stems, role: str) -> str:
        """Of this tensor of the first expert."""
        return str(self.checkpoint.tensor(self.first(stems, role)).get_dtype())

    def scale_shape(self, encoding: Encoding, stems: Stems) -> list[int]:
        """A fused tensor is blocked as a whole or as gate and up apart. A pack takes both."""
        rows, columns = self.matrix_shape(stems)
        if rows == 2 * self.intermediate and stems is self.w13 and encoding.group[0] == _BLOCK:
            apart = encoding.scale_shape(self.intermediate, columns)
            apart[0] *= 2
            if self.fits(
                self.checkpoint.tensor(self.first(stems, SCALE)).get_shape(), stems, apart
            ):
                return apart
        return encoding.scale_shape(rows, columns)

    def matrix_shape(self, stems: Stems) -> tuple[int, int]:
        """The rows and columns of the values under each of these stems."""
        w13 = stems is self.w13
        return (self._w13_rows, self.hidden) if w13 else (self.hidden, self.intermediate)

    def fits(self, found: list[int], stems: Stems, shape: list[int], shared: bool = False) -> bool:
        """`shared` allows one number for a whole stack of experts."""
        return squeezed(found) == squeezed(self.stored_shape(stems, shape)) or (
            shared and not squeezed(found)
        )

    def stored_shape(self, stems: Stems, shape: list[int]) -> list[int]:
        """Of the tensor that holds a matrix of this shape."""
        return self.stack + (shape[::-1] if self.is_transposed(stems) else shape)

    def flat_blocks(self, stems: Stems, shape: list[int], role: str) -> list[int]:
        """gpt-oss gives each group of codes an axis of its own."""
        if self.suffixes(stems)[role] == "_blocks" and shape[3:] == [_MX_GROUP // 2]:
            return [*shape[:2], shape[2] * shape[3]]
        return shape

    def mismatch(self, name: str, found: object, expected: object) -> MoEEpConfigError:
        """The error for a tensor that is unlike the others."""
        return self.checkpoint.error(
            f"{name} is {found}, but the config and the layer's other tensors call for {expected}. "
            "A layer's experts need the same sizes and the same format: use an edition in which "
            "they have them."
        )

    def _check_gptq(self, stems: Stems) -> None:
        suffixes, config = self.suffixes(stems), self.quantization
        if suffixes[CODES] != GPTQ:
            return
        name = self.first(stems, CODES)
        kinds = [str(kind).lower() for kind in config.values("version", "format")]
        if self.is_awq(stems) and (
            others := [k for k in kinds if k.startswith(("gemv", "marlin"))]
        ):
            problem = f"AWQ weights in the layout {others[0]}, and only gemm is read"
        elif not config.values("bits") or ZEROS not in suffixes or self.stack:
            problem = "GPTQ or AWQ weights without the config's bits or each expert's qzeros"
        elif config.says("desc_act", "true") and GROUP_INDEX not in suffixes:
            problem = "GPTQ weights in activation order (desc_act), without their g_idx"
        else:
            return
        raise self.checkpoint.error(f"{name} holds {problem}. {SUPPORTED}")

    def _refuse_mixed_dtypes(self, stems: Stems) -> None:
        first, dtype = self.first(stems, CODES), self.dtype(stems, CODES)
        for expert, stem in product(self.present, stems):
            name = self.block.name(stem, CODES, expert)
            if (other := self.checkpoint.tensor(name).get_dtype()) != dtype:
                raise mixed_formats(self.checkpoint, f"{name} is {other}, and {first} is {dtype}")
        scaled = SCALE in self.suffixes(stems)
        if (
            scaled
            and dtype in VALUES
            and self.first(stems, SCALE) not in self.checkpoint.tensor_files
        ):
            raise mixed_formats(self.checkpoint, f"{first} is {dtype}, and others have scales")

    def _choose_by_dtypes(self, stems: Stems) -> list[Encoding]:
        dtype, suffixes = self.dtype(stems, CODES), self.suffixes(stems)
        scale = self.dtype(stems, SCALE) if SCALE in suffixes else None
        w4afp8 = self.quantization.says("quant_method", "w4afp8") or (
            self.quantization.says("quant_algo", "w4a8_awq")
            and suffixes.get(SCALE) == ".weight_scale_inv"
        )
        encodings = (*ENCODINGS, W4AFP8) if w4afp8 else ENCODINGS
        fitting = [e for e in encodings if dtype in e.codes and scale in (e.scales or [None])]
        if not fitting:
            raise self.checkpoint.error(
                f"{self.first(stems, CODES)} is {dtype} with {scale or 'no'} scales, which no "
                f"kernel reads. {SUPPORTED}"
            )
        return fitting

    def _find_sizes(self, fitting: dict[Stems, list[Encoding]]) -> dict[Stems, list[Encoding]]:
        """Returns the encodings whose elements hold as many values as these sizes call for."""
        fused = self.block.layout.parts // len(self.w13)
        counts = [sorted({e.codes_per_item for e in fitting[stems]}) for stems in self.sides]
        # With a gate, [H, 2I] beside [I, H] cannot be mistaken for [2I, H] beside [H, I].
        for transposed, *per_item in product(range(len(self.stack) + 1), *counts):
            self._is_stack_transposed = bool(transposed)
            first, down = (self._code_shape(stems) for stems in self.sides)
            self.hidden, self.intermediate, self._w13_rows = (
                down[0],
                down[1] * per_item[1],
                first[0],
            )
            expected = fused * self.intermediate, self.hidden
            if (first[0], first[1] * per_item[0]) == expected and 0 not in down:
                return {
                    stems: [e for e in fitting[stems] if e.codes_per_item == count]
                    for stems, count in zip(self.sides, per_item, strict=True)
                }
        raise self.checkpoint.error(
            f"{self._describe(self.w13, CODES)} and {self._describe(self.w2, CODES)} do not fit "
            f"each other with {' or '.join(map(str, counts[1]))} values in each element. "
            f"{SUPPORTED}"
        )

    def _choose_by_scale_shape(self, fitting: dict[Stems, list[Encoding]]) -> dict[Stems, Encoding]:
        """Small matrices fit several encodings. One that fits both is then the likelier."""
        down, first = (self._with_scale_shape(fitting[stems], stems) for stems in self.sides[::-1])
        shared = [each for each in down if each in first]
        return {self.w2: (shared or down)[0], self.w13: (shared or first)[0]}

    def _with_scale_shape(self, encodings: list[Encoding], stems: Stems) -> list[Encoding]:
        if not encodings[0].scales:
            return encodings
        found = self.checkpoint.tensor(self.first(stems, SCALE)).get_shape()
        options = [(e, self.scale_shape(e, stems)) for e in encodings]
        fitting = [e for e, shape in options if self.fits(found, stems, shape, e.group[0] == WHOLE)]
        if not fitting:
            usable = (str(self.stored_shape(stems, shape)) for _, shape in options)
            raise self.checkpoint.error(
                f"{self._describe(stems, SCALE)} should be {' or '.join(dict.fromkeys(usable))}. "
                f"{SUPPORTED}"
            )
        return fitting

    def _check_other_tensors(self, stems: Stems) -> None:
        suffixes, encoding = self.suffixes(stems), self.encodings[stems]
        has_words = encoding.is_integer and encoding.codes_per_item >= 4
        allowed = {
            GLOBAL_SCALE: encoding.format == "nvfp4",
            ZEROS: has_words,
            GROUP_INDEX: has_words,
        }
        for role in (role for role in suffixes if not allowed.get(role, True)):
            raise self.checkpoint.error(
                f"{self.first(stems, role)} holds the {role}, which {encoding.format} weights do "
                f"not have{' unless they are packed in int32' if encoding.is_integer else ''}. "
                f"{SUPPORTED}"
            )
        if GLOBAL_SCALE not in suffixes and encoding.format == "nvfp4":
            raise self.checkpoint.error(
                f"{self.first(stems, CODES)} is NVFP4, but has no weight_scale_2 or "
                "weight_global_scale, without which its values are off by an unknown factor. "
                "Download or save the model again."
            )

    def _check_stated_groups(self, encoding: Encoding) -> None:
        """Shapes alone may mislead: 192 columns have two groups of 128, or of 96."""
        group = encoding.group[1]
        if encoding.format == "fp8_block":
            keys, expected = ["weight_block_size", "block_structure"], [group, group]
            stated = self.quantization.values(*keys)
            if stated and expected not in stated and f"{group}x{group}" not in stated:
                raise self.checkpoint.error(f"{' or '.join(keys)} is {stated[0]}. {SUPPORTED}")
        elif encoding.is_integer:
            partial = any(
                size > group and size % group for size in (self.hidden, self.intermediate)
            )
            if (
                partial
                and (stated := self.quantization.values("group_size", "moe_group_size"))
                and group not in stated
            ):
                raise self.checkpoint.error(f"group_size is {stated[0]!r}. {SUPPORTED}")

    def _common_format(self) -> tuple[str, str]:
        first, down = (self.encodings[stems] for stems in self.sides)
        formats = {first.format, down.format}
        fine = min(first.group[1], down.group[1]) < _LEAST_INT8_GROUP
        if len(formats) > 1:
            wider = "int8" if formats == {"int4", "int8"} and not fine else "bf16"
            return wider, f"gate and up are {first.format}, and down is {down.format}"
        if first.format == "int8" and fine:
            return "bf16", f"its INT8 has groups of under {_LEAST_INT8_GROUP}"
        return first.format, ""

    def _code_shape(self, stems: Stems) -> list[int]:
        """The rows of one expert's matrix, and the elements of a row."""
        name = self.first(stems, CODES)
        shape = self.flat_blocks(stems, self.checkpoint.tensor(name).get_shape(), CODES)
        if len(shape) != len(self.stack) + 2 or shape[:-2] != self.stack:
            raise self.mismatch(name, shape, [*self.stack, "rows", "columns"])
        rows, items = shape[:-3:-1] if self.is_transposed(stems) else shape[-2:]
        return [8 * rows, items // 8] if self.is_awq(stems) else [rows, items]

    def _describe(self, stems: Stems, role: str) -> str:
        name = self.first(stems, role)
        return f"{name} ({self.dtype(stems, role)} {self.checkpoint.tensor(name).get_shape()})"
