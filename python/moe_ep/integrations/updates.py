"""Checks the experts' tensors of a weight update, by their names in a checkpoint.

The engines' loaders take a smaller tensor for one that they must pad, cut a larger one, cast any
dtype, and skip what they do not know. None of that is an error to them.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from moe_ep.checkpoint.layouts import (
    BIAS,
    CODES,
    GLOBAL_SCALE,
    GROUP_INDEX,
    SCALE,
    ZEROS,
    ExpertTensor,
    Place,
    expert_tensor,
)
from moe_ep.errors import MoEEpConfigError
from moe_ep.tensors import Tensor

Weights = Iterable[tuple[str, Tensor]]

_FLOATS = ("bfloat16", "float16", "float32")
_NIBBLES = ("uint8", "int8", "float4_e2m1fn_x2")
_E4M3, _E8M0 = ("float8_e4m3fn",), ("uint8", "float8_e8m0fnu")
# The bits of a code, the rows and columns that share a scale (0 is all), and the dtypes of both.
_FORMATS = {
    "bf16": (16, 0, 0, _FLOATS, ()),
    "fp8_tensor": (8, 0, 0, _E4M3, _FLOATS),
    "fp8_channel": (8, 1, 0, _E4M3, _FLOATS),
    "fp8_block": (8, 128, 128, _E4M3, (*_FLOATS, "float8_e8m0fnu")),
    "mxfp8": (8, 1, 32, _E4M3, _E8M0),
    "mxfp4": (4, 1, 32, _NIBBLES, _E8M0),
    "nvfp4": (4, 1, 16, _NIBBLES, _E4M3),
    "int4": (4, 1, 0, ("int8",), _FLOATS),
    "int8": (8, 1, 0, ("int8",), _FLOATS),
}
_WORD = 32  # Integers that are not bytes are packed in int32.
_MX_BYTES = 16  # Of one of gpt-oss's blocks.
_NUMBER = r"\.(?:0|[1-9]\d*)(?=\.)"  # Of a layer or an expert.


class UpdateError(MoEEpConfigError):
    """A weight update does not fit the model."""


@dataclass(frozen=True)
class Stored:
    """How a checkpoint holds a layer's experts: whole, and before any padding.

    Attributes:
        parameters: The names of the engine's parameters for w2, after "w2_".
        group: The columns of an integer matrix that share a scale. -1 or None is a whole row.
    """

    count: int
    hidden_size: int
    width: int
    format: str
    parameters: frozenset[str]
    is_gated: bool = True
    has_bias: bool = False
    group: int | None = None
    has_zero_points: bool = False

    @property
    def matrices(self) -> tuple[str, ...]:
        return ("gate", "up", "down") if self.is_gated else ("up", "down")

    @property
    def roles(self) -> list[str]:
        """The kinds of tensor that each matrix has."""
        has = {CODES: True, SCALE: self.format != "bf16", GLOBAL_SCALE: self.format == "nvfp4"}
        has |= {ZEROS: self.has_zero_points, BIAS: self.has_bias}
        return [role for role in has if has[role]]

    def fault_of(self, found: ExpertTensor, tensor: Tensor) -> str | None:
        """Why the layer cannot take this tensor, as what follows its name."""
        part, dtype = found.suffix.lstrip("."), str(tensor.dtype).removeprefix("torch.")
        if found.expert is not None and found.expert >= self.count:
            return f"is not one of the model's {self.count} experts"
        if "qweight" in self.parameters and found.role in (BIAS, GROUP_INDEX):
            return None  # GPTQ's and AWQ's writers add these, with nothing in them.
        # Models rename the tensors that are stacked or microscaled, and a bare "scale".
        keeps_name = found.expert is not None and self.format[:2] != "mx" and part != "scale"
        is_foreign = keeps_name and found.role != BIAS and part not in self.parameters
        if part != "qzeros" and (is_foreign or found.role not in self.roles):
            return f"is no part of the model's {self.format} experts"
        dtypes, shapes = self._dtypes(found), self._shapes(found)
        if dtype not in dtypes:
            return f"is {dtype}, and the model's {self.format} experts take {' or '.join(dtypes)}"
        if _squeezed(tensor.shape) not in map(_squeezed, shapes):
            nearest = min(shapes, key=lambda shape: _distance(shape, tensor.shape))
            return f"has the shape {list(tensor.shape)}, and the model's is {list(nearest)}"
        return None

    def needs(self, found: ExpertTensor, tensor: Tensor) -> bool:
        """Whether the experts would be wrong if the engine skipped this tensor."""
        if found.role:
            return found.role in self.roles
        # What is neither numbered nor stacked may be a router that is kept beside them.
        return bool(found.matrices) or found.expert is not None or len(tensor.shape) >= 3

    def _dtypes(self, found: ExpertTensor) -> tuple[str, ...]:
        *_, codes, scales = _FORMATS[self.format]
        if found.role == ZEROS or (found.role == CODES and self._is_in_words(found)):
            return ("int32",)
        return codes if found.role == CODES else scales if found.role == SCALE else _FLOATS

    def _is_in_words(self, found: ExpertTensor) -> bool:
        return self.format.startswith("int") and found.suffix in (".weight_packed", ".qweight")

    def _shapes(self, found: ExpertTensor) -> list[tuple[int, ...]]:
        bits, block_rows, block_columns, *_ = _FORMATS[self.format]
        fused = len(found.matrices) if self.is_gated else 1
        rows, columns = fused * self.width, self.hidden_size
        if found.matrices == ("down",):
            rows, columns = columns, rows
        stack = (self.count,) * (found.expert is None)
        groups = math.ceil(columns / (max(self.group or 0, block_columns) or columns))
        packed_rows = math.ceil(rows * bits / _WORD)
        packed_columns = math.ceil(columns * bits / _WORD)
        if found.role == GLOBAL_SCALE or (found.role == SCALE and not block_rows):
            return [stack, (*stack, fused), ()]
        if found.role == BIAS:
            return [(*stack, rows)]
        if found.suffix == ".qweight":  # AWQ packs its rows, and GPTQ its columns.
            shape = (columns, packed_rows) if self.has_zero_points else (packed_columns, rows)
        elif found.role == ZEROS:
            shape = (groups, packed_rows) if found.suffix == ".qzeros" else (packed_rows, groups)
        elif found.role == SCALE:
            shape = fused * math.ceil(rows / fused / block_rows), groups
            shape = shape[::-1] if found.suffix == ".scales" else shape
        else:
            in_bytes = columns // 2 if bits == 4 else columns
            shape = rows, packed_columns if self._is_in_words(found) else in_bytes
        shapes = [(*stack, *shape)]
        if stack:  # Llama 4, Qwen3-VL and gpt-oss transpose theirs.
            shapes.append((*stack, *shape[::-1]))
        if self.format == "mxfp4" and found.role == CODES:
            shapes.append((*stack, rows, groups, _MX_BYTES))
        return shapes


def _squeezed(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _distance(shape: Sequence[int], other: Sequence[int]) -> tuple[int, int]:
    return abs(len(shape) - len(other)), sum(a != b for a, b in zip(shape, other, strict=False))


def parameters_of(experts: Any) -> frozenset[str]:
    return frozenset(name[3:] for name in experts._parameters if name.startswith("w2_"))


@dataclass
class Update:
    """The tensors that one update has brought so far.

    Attributes:
        layers: Those that we serve. Tensors of other layers and modules pass unchecked.
        loads: Whether the engine would load a tensor like this one under any of some names.
        familiar: The kinds of tensor in the first checkpoint, which a model may convert.
        spellings: That checkpoint's names and those that `loads` took, without their numbers.
    """

    layers: dict[Place, Stored]
    loads: Callable[[list[str], Tensor], bool]
    familiar: set[Any] = field(default_factory=set)
    spellings: set[str] = field(default_factory=set)
    _brought: dict[Place, set[tuple[int, str, str | None]]] = field(
        default_factory=lambda: defaultdict(set)
    )

    def anew(self) -> Update:
        return Update(self.layers, self.loads, self.familiar, self.spellings)

    def learn(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Passes on the tensors of the first checkpoint."""
        for name, tensor in weights:
            if (found := expert_tensor(name)) is not None:
                self.familiar.add(_kind_of(found, tensor))
                self.spellings.add(_spelling_of(name))
            yield name, tensor

    def checked(self, weights: Weights) -> Weights:
        """Refuses a list before any of it is loaded, and else each tensor before it is."""
        if not isinstance(weights, Sequence):
            return (pair for pair in weights if self.add([pair]))
        self.add(weights)
        return weights

    def add(self, weights: Weights) -> Update:
        """Refuses all of them, or notes all of them."""
        brought: list[tuple[Place, Any]] = []
        for name, tensor in weights:
            found = expert_tensor(name)
            if found is None or (layer := self.layers.get(found.place)) is None:
                continue
            is_new = _kind_of(found, tensor) not in self.familiar
            is_extra = (found.expert or 0) >= layer.count
            if found.role and (is_new or is_extra) and (fault := layer.fault_of(found, tensor)):
                raise UpdateError(
                    f"{name} {fault}. Update the model with experts of the sizes and the "
                    "quantisation that it started with, or restart the engine."
                )
            if layer.needs(found, tensor):
                self._require_loadable(name, tensor, layer.count)
            if not found.matrices:
                continue
            experts = range(layer.count) if found.expert is None else [found.expert]
            matrices = found.matrices if layer.is_gated or "down" in found.matrices else ["up"]
            brought.append((found.place, product(experts, matrices, [found.role])))
        for place, parts in brought:
            self._brought[place].update(parts)
        return self

    def _require_loadable(self, name: str, tensor: Tensor, count: int) -> None:
        if (spelling := _spelling_of(name)) in self.spellings:
            return
        # A model may skip the experts of other ranks.
        names = (re.sub(rf"\.experts{_NUMBER}", f".experts.{each}", name) for each in range(count))
        if not self.loads(list(dict.fromkeys(names)), tensor):
            raise UpdateError(
                f"{name} is no name under which the engine loads this model's experts. Name, fuse "
                "and stack them as the model's published checkpoint does, or leave the tensor out."
            )
        self.spellings.add(spelling)

    def require_whole_matrices(self) -> None:
        """Codes mean nothing without their scales, or with those of other codes."""
        for place, brought in self._brought.items():
            roles = [role for role in self.layers[place].roles if role != BIAS]
            matrices = {(expert, matrix) for expert, matrix, role in brought if role in roles}
            self._require(place, matrices, roles, "all of a matrix's tensors")

    def require_whole_layers(self, local: dict[Place, Collection[int]] | None = None) -> None:
        """`local` has the experts that this rank needs, if the sender may leave out the others."""
        for place in self._brought:
            layer = self.layers[place]
            experts = (local or {}).get(place, range(layer.count))
            matrices = product(experts, layer.matrices)
            self._require(place, matrices, layer.roles, "all of a layer's experts")

    def require_whole_model(self) -> None:
        """A checkpoint has all the routed experts, or leaves them all as they are."""
        if any(not place.is_shared for place in self._brought):
            for place in self.layers:
                if not place.is_shared:
                    self._brought.setdefault(place, set())
        self.require_whole_layers()

    def _require(
        self, place: Place, matrices: Iterable[tuple[int, str]], roles: list[str], what: str
    ) -> None:
        brought = self._brought[place]
        if any(role is None for *_, role in brought):
            return  # One of the model's own names may stand for the one that seems to be missing.
        missing = sorted({(*matrix, role) for matrix in matrices for role in roles} - brought)
        if missing:
            expert, matrix, role = missing[0]
            owner = "the shared expert" if place.is_shared else f"expert {expert}"
            more = f", and {len(missing) - 1} more of that layer's tensors" * (len(missing) > 1)
            raise UpdateError(
                f"The update lacks the {'weight' if role == CODES else role} of {owner}'s {matrix} "
                f"projection in layer {place.layer}{more}. Send {what}."
            )


def _kind_of(found: ExpertTensor, tensor: Tensor) -> Any:
    return found.place, found.matrices, found.suffix, tensor.dtype, tensor.shape


def _spelling_of(name: str) -> str:
    return re.sub(_NUMBER, ".", name)
