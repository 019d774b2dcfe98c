"""Copies a layer's tensors into those of a weight pack, one matrix at a time."""

from __future__ import annotations

from typing import Any

import torch

from moe_ep.checkpoint import integers
from moe_ep.checkpoint.encodings import FACTORS, VALUES, WHOLE, WORDS
from moe_ep.checkpoint.geometry import Geometry, Stems, squeezed
from moe_ep.checkpoint.layouts import (
    BIAS,
    CODES,
    EMPTY,
    GLOBAL_SCALE,
    GPTQ,
    GROUP_INDEX,
    RECIPROCAL,
    SCALE,
    ZEROS,
    mixed_formats,
)
from moe_ep.checkpoint.matrices import Matrices
from moe_ep.core.caller import warn_caller
from moe_ep.weights import MoEWeightPack

_BLOCK = 128
_SIGN_BITS = 0x88  # Flipping them turns two's-complement nibbles into their values plus 8.


class Reader(Geometry):
    """Holds every expert to the geometry of the first. Zero points and group indices may widen the
    format, so it reads those at once."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._interleaved, self._device = False, torch.device("cpu")
        self._zeros = {stems: self._read_zeros(stems) for stems in self.sides}
        self._groups = {stems: self._read_groups(stems) for stems in self.sides}
        for stems in self.sides:
            if self._groups[stems] is not None:
                self.format, self.why_wider = "bf16", "its groups are in activation order"
            elif self._zeros[stems] is not None and self.encodings[stems].format == "int8":
                self.format, self.why_wider = "bf16", "its INT8 has zero points"

    def tensors(self, interleaved: bool, device: torch.device) -> dict[str, Any]:
        """By their fields in a pack. `interleaved` rows are taken apart into gate and up."""
        self._interleaved, self._device = interleaved, device
        self._refuse_unclear_blocks()
        if self.why_wider:
            warn_caller(
                f"{self.checkpoint.name}: {self.why_wider}, which no kernel reads as it is. The "
                f"experts are held in {self.format}, and take its memory and time."
            )
        rows = self.block.layout.parts * self.intermediate
        zero = torch.zeros((), dtype=torch.bfloat16, device=device)
        blank = MoEWeightPack(
            zero.expand(1, rows, self.hidden), zero.expand(1, self.hidden, self.intermediate)
        )
        w13 = self._read_matrices("w13", self.w13).fields(self.format, blank)
        return w13 | self._read_matrices("w2", self.w2).fields(self.format, blank)

    def _refuse_unclear_blocks(self) -> None:
        unclear = self.intermediate % _BLOCK > _BLOCK // 2 or self._interleaved
        blocked = self.encodings[self.w13].format == "fp8_block"
        if blocked and self.block.layout.fused and unclear:
            raise self.checkpoint.error(
                f"at intermediate size {self.intermediate}, the blocks of "
                f"{self.first(self.w13, SCALE)} cannot be told apart into gate and up. "
                "Use a checkpoint that stores gate and up as separate tensors."
            )

    def _read_matrices(self, name: str, stems: Stems) -> Matrices:
        encoding, suffixes = self.encodings[stems], self.suffixes(stems)
        rows, columns = self.matrix_shape(stems)

        def factors(role: str) -> torch.Tensor:
            return self._read(stems, role, [1, 1], FACTORS).flatten(1).squeeze(1)

        tensors = {"codes": self._read_codes(stems)}
        if encoding.group[0] == WHOLE:
            tensors["scale"] = factors(SCALE)
        elif encoding.scales:
            shape = self.scale_shape(encoding, stems)
            tensors["scale"] = self._read(stems, SCALE, shape, encoding.scales)
        if GLOBAL_SCALE in suffixes:
            tensors["global_scale"] = factors(GLOBAL_SCALE)
        if BIAS in suffixes:
            tensors["bias"] = self._read(stems, BIAS, [rows, 1], VALUES).flatten(1)
        if (zeros := self._zeros[stems]) is not None:
            if self._interleaved and stems is self.w13:
                zeros = torch.cat((zeros[:, ::2], zeros[:, 1::2]), dim=1)
            tensors["zeros"] = zeros.to(self._device)
        if (groups := self._groups[stems]) is not None:
            tensors["groups"] = groups.to(self._device)
        return Matrices(name, encoding, columns, **tensors)

    def _read_codes(self, stems: Stems) -> torch.Tensor:
        encoding = self.encodings[stems]
        rows, columns = self.matrix_shape(stems)
        if self.is_awq(stems):
            words = self._read(stems, CODES, [rows // 8, columns], encoding.codes)
            codes = words.view(len(words), -1, columns // 8)
            for out, own in zip(codes, words, strict=True):
                out.copy_(integers.pack_nibbles(integers.unpack_rows(own, 8, awq=True)))
            return codes
        codes = self._read(stems, CODES, [rows, columns // encoding.codes_per_item], encoding.codes)
        if encoding.format == "int8" and encoding.codes_per_item > 1:  # They are the value + 128.
            return codes.view(torch.int8).bitwise_xor_(-128)
        return self._offset(codes) if encoding.signed else codes

    def _read_zeros(self, stems: Stems) -> torch.Tensor | None:
        """None if the weights are symmetric."""
        if ZEROS not in self.suffixes(stems):
            return None
        encoding, awq = self.encodings[stems], self.is_awq(stems)
        per_word = encoding.codes_per_item
        rows, groups = self.scale_shape(encoding, stems)
        words = self._read(stems, ZEROS, [rows // per_word, groups], WORDS)
        middle = 8 if per_word == 8 else 128
        if self.suffixes(stems)[CODES] == GPTQ and not awq:
            # AutoRound writes a symmetric layer of an asymmetric model in the other convention.
            stored = integers.unpack(words, per_word)
            if self.quantization.says("sym", "true") and any(
                stored.eq(zero).all() for zero in (middle - 1, middle)
            ):
                return None
            words = integers.restore_gptq_zeros(words, per_word, self.quantization)
        zeros = integers.unpack_rows(words, per_word, awq)
        return None if zeros.eq(middle).all() else zeros

    def _read_groups(self, stems: Stems) -> torch.Tensor | None:
        """None if each group is a run of neighbouring columns."""
        if GROUP_INDEX not in self.suffixes(stems):
            return None
        columns = self.matrix_shape(stems)[1]
        groups = self._read(stems, GROUP_INDEX, [1, columns], {"I32": "int64", "I64": "int64"})
        in_order = torch.arange(columns) // self.encodings[stems].group[1]
        if groups.eq(in_order).all() or groups.eq(-1).all():  # compressed-tensors' word for unset.
            return None
        for index, part, column in (groups.lt(0) | groups.gt(in_order[-1])).nonzero()[:1].tolist():
            expert = self.present[0] if self.experts[index] == EMPTY else self.experts[index]
            raise self.checkpoint.error(
                f"{self.block.name(stems[part], GROUP_INDEX, expert)} names group "
                f"{groups[index, part, column]}, but the last is {in_order[-1]}. "
                "Download or save the model again."
            )
        return groups

    def _offset(self, codes: torch.Tensor) -> torch.Tensor:
        """Signed nibbles as a pack holds them."""
        if codes.shape[-1] % 4:
            raise self.checkpoint.error(
                f"its INT4 matrices have {2 * codes.shape[-1]} columns. Use a multiple of 32."
            )
        return codes.bitwise_xor_(_SIGN_BITS).view(torch.int32)

    def _read(
        self, stems: Stems, role: str, shape: list[int], dtypes: dict[str, str]
    ) -> torch.Tensor:
        """For each expert, the stems' tensors of `shape`, one below the other."""
        stored = self.dtype(stems, role)
        if stored not in dtypes:
            raise self.mismatch(self.first(stems, role), stored, " or ".join(dtypes))
        dtype = getattr(torch, dtypes[stored])
        out = torch.empty(len(self.experts), len(stems), *shape, dtype=dtype, device=self._device)
        interleaved = self._interleaved and stems is self.w13 and shape[0] > 1
        for index, expert in enumerate(self.experts):
            if expert == EMPTY and role not in (ZEROS, GROUP_INDEX):
                out[index] = torch.tensor(int(role == GLOBAL_SCALE)).to(dtype)
                continue
            source = self.present[0] if expert == EMPTY else expert  # These must show the format.
            for part, stem in enumerate(stems):
                name = self.block.name(stem, role, source)
                matrix = self._matrix(stems, name, source, role, shape, stored)
                if role in (SCALE, GLOBAL_SCALE, BIAS):
                    numbers = self._numbers(name, matrix)
                    matrix = numbers if dtype == torch.float32 else matrix
                if dtype == torch.uint8:
                    matrix = matrix.view(dtype)
                out[index, part] = torch.cat((matrix[::2], matrix[1::2])) if interleaved else matrix
        return out.flatten(1, 2)

    def _matrix(
        self, stems: Stems, name: str, expert: int, role: str, shape: list[int], dtype: str
    ) -> torch.Tensor:
        tensor = self.checkpoint.tensor(name)
        found = self.flat_blocks(stems, tensor.get_shape(), role)
        if not self.fits(found, stems, shape, shape == [1, 1]):
            raise self.mismatch(name, tensor.get_shape(), self.stored_shape(stems, shape))
        if tensor.get_dtype() != dtype:
            difference = f"{name} is {tensor.get_dtype()}, and others of its kind are {dtype}"
            raise mixed_formats(self.checkpoint, difference)
        matrix: torch.Tensor = tensor[expert] if self.stack and squeezed(found) else tensor[...]
        return matrix.reshape(shape[::-1]).T if self.is_transposed(stems) else matrix.reshape(shape)

    def _numbers(self, name: str, matrix: torch.Tensor) -> torch.Tensor:
        """What scales or biases stand for, which must be finite. Bytes are E8M0."""
        stored = (
            matrix.view(torch.float8_e8m0fnu) if matrix.dtype == torch.uint8 else matrix
        ).float()
        numbers = stored.reciprocal() if name.endswith(RECIPROCAL) else stored
        invalid = stored[~(stored.isfinite() & numbers.isfinite())]
        if len(invalid):
            raise self.checkpoint.error(
                f"{name} holds {float(invalid[0])}, which gives no finite weight. "
                "Quantise or download the model again."
            )
        return numbers
