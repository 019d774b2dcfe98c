"""One rank's experts in checkpoint layout."""

from __future__ import annotations

import inspect
import operator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from moe_ep.errors import MoEEpConfigError
from moe_ep.tensors import Tensor

W13_ORDERS = ("gate_up", "up_gate", "interleaved")


class _WrongClassError(MoEEpConfigError, TypeError):
    """Bad input that FlashInfer raises `TypeError` for."""


@dataclass(frozen=True)
class Formula:
    """What a model's experts compute with their weights. The fields are `AutoMegaMoeConfig`'s."""

    activation: str = "swiglu"
    clamp: float | None = None
    apply_weight_on_input: bool = False


@dataclass(frozen=True, eq=False)
class MoEWeightPack:
    """The L experts of one rank. A value is its code times its scale.

    Calling this class gives `UnquantizedMoEWeights` without scales and `PrequantizedMoEWeights`
    with both.

    Attributes:
        w13: [L, 2I, H], the gate and up projections; [L, I, H] for an activation without a gate.
            4-bit codes are packed along the last axis, earlier columns in lower bits.
        w2: [L, H, I], the down projection.
        w13_scale: The scales of `w13`'s blocks, groups or rows, or of whole matrices.
        w2_scale: Likewise for `w2`.
        format: "bf16", "fp8_block", "fp8_tensor", "fp8_channel", "mxfp8", "mxfp4", "nvfp4",
            "int4", "int8" or "bf16_12bit"; without it, dtypes and scale shapes decide.
        w13_bias: bf16 or float32, one for each row of `w13`, added before the clamp.
        w2_bias: bf16 or float32 [L, H], added before the routing weight multiplies.
        w13_global_scale: NVFP4's second factor: float32 [L], or [L, 2] for the halves of `w13`.
        w2_global_scale: Likewise, float32 [L].
        w13_zero_point: What INT4 subtracts from its codes, 8 by default: uint8, one for each scale.
        w2_zero_point: Likewise.
        expert_ids: The id of each expert, or -1 for an empty slot. A layer refuses to run one in
            another's place.
        w13_order: "gate_up", "up_gate" or "interleaved": how the rows of `w13` lie.
        formula: What the experts compute. A layer follows this and `w13_order`, and refuses a
            setting that contradicts either. Where they are None, the layer's config decides.
        quantization_error: In a result of `quantize`, the relative L2 change of the worst matrix.
    """

    w13: Tensor
    w2: Tensor
    w13_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    _: KW_ONLY
    format: str | None = None
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    w13_global_scale: Tensor | None = None
    w2_global_scale: Tensor | None = None
    w13_zero_point: Tensor | None = None
    w2_zero_point: Tensor | None = None
    expert_ids: tuple[int, ...] | None = None
    w13_order: str | None = None
    formula: Formula | None = None

    # Not a field, so that a pack derived with `dataclasses.replace` does not inherit it.
    quantization_error: ClassVar[float | None] = None
    _is_dummy: ClassVar[bool] = False

    def __new__(
        cls, w13: Tensor = None, w2: Tensor = None, w13_scale: Tensor = None, *_: Any, **__: Any
    ) -> MoEWeightPack:
        usual = UnquantizedMoEWeights if w13_scale is None else PrequantizedMoEWeights
        return object.__new__(usual if cls is MoEWeightPack else cls)

    def __post_init__(self) -> None:
        scaled = self.w13_scale is not None
        if scaled != (self.w2_scale is not None):
            given, missing = ("w13_scale", "w2_scale") if scaled else ("w2_scale", "w13_scale")
            raise MoEEpConfigError(
                f"{given} is given, but {missing} is None; pass both or neither."
            )
        if isinstance(self, UnquantizedMoEWeights if scaled else PrequantizedMoEWeights):
            raise _WrongClassError(
                f"w13_scale and w2_scale are {'given' if scaled else 'None'}, which does not fit "
                f"{type(self).__name__}; call MoEWeightPack, which picks the class."
            )
        if self.expert_ids is not None:
            object.__setattr__(self, "expert_ids", _to_ids(self.expert_ids))
        if self.w13_order not in (None, *W13_ORDERS):
            raise MoEEpConfigError(
                f"w13_order is {self.w13_order!r}; the choices are: {', '.join(W13_ORDERS)}."
            )
        if not isinstance(self.formula, Formula | None):
            raise MoEEpConfigError(f"formula is {self.formula!r}; pass a Formula, or None.")


# `help` and `inspect` read the signature of `__new__`.
vars(MoEWeightPack.__new__)["__signature__"] = inspect.signature(MoEWeightPack.__init__)


@dataclass(frozen=True, eq=False)
class UnquantizedMoEWeights(MoEWeightPack):
    """Weights without scales."""


@dataclass(frozen=True, eq=False)
class PrequantizedMoEWeights(MoEWeightPack):
    """Codes with their scales."""


def dummy_moe_weights(
    *, num_local_experts: int, hidden: int, intermediate: int = 1, device: Any = "cpu"
) -> MoEWeightPack:
    """Float32 torch zeros in the shapes of a pack. With no kernel, they give the identity."""
    import torch

    options = {"dtype": torch.float32, "device": device}
    pack = MoEWeightPack(
        torch.zeros(num_local_experts, 2 * intermediate, hidden, **options),
        torch.zeros(num_local_experts, hidden, intermediate, **options),
    )
    object.__setattr__(pack, "_is_dummy", True)
    return pack


def is_dummy(pack: MoEWeightPack) -> bool:
    """Whether `dummy_moe_weights` made the pack, and nobody has filled it since."""
    return pack._is_dummy and (pack.w13.is_meta or not (pack.w13.any() or pack.w2.any()))


def _to_ids(given: Any) -> tuple[int, ...]:
    try:
        ids = tuple(map(operator.index, given.tolist() if hasattr(given, "tolist") else given))
    except TypeError:
        ids = None
    if ids is None or isinstance(given, set | frozenset) or not all(-1 <= i < 2**31 for i in ids):
        raise MoEEpConfigError(
            f"expert_ids is {given!r}; pass a sequence of experts' ids, with -1 for an empty slot."
        )
    return ids
