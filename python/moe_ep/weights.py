"""One rank's experts in checkpoint layout."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from moe_ep.errors import MoEEpConfigError
from moe_ep.tensors import Tensor


@dataclass(frozen=True, eq=False)
class MoEWeightPack:
    """The L experts of one rank. A value is its code times its scale.

    Calling this class gives `UnquantizedMoEWeights` without scales and `PrequantizedMoEWeights`
    with both.

    Attributes:
        w13: [L, 2I, H], the gate and up projections.
        w2: [L, H, I], the down projection.
        w13_scale: For block FP8, float32 [L, 2 ceil(I/128), ceil(H/128)].
        w2_scale: For block FP8, float32 [L, ceil(H/128), ceil(I/128)].
        format: "bf16" or "fp8_block"; without it, dtypes and scale shapes decide.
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

    def __post_init__(self) -> None:
        scaled = self.w13_scale is not None
        if scaled != (self.w2_scale is not None):
            given, missing = ("w13_scale", "w2_scale") if scaled else ("w2_scale", "w13_scale")
            raise MoEEpConfigError(
                f"{given} is given, but {missing} is None; pass both or neither."
            )
        if type(self) is MoEWeightPack:
            subclass = PrequantizedMoEWeights if scaled else UnquantizedMoEWeights
            object.__setattr__(self, "__class__", subclass)
        elif isinstance(self, UnquantizedMoEWeights if scaled else PrequantizedMoEWeights):
            raise MoEEpConfigError(
                f"w13_scale and w2_scale are {'given' if scaled else 'None'}, which does not fit "
                f"{type(self).__name__}; call MoEWeightPack, which picks the class."
            )


@dataclass(frozen=True, eq=False)
class UnquantizedMoEWeights(MoEWeightPack):
    """Weights without scales."""


@dataclass(frozen=True, eq=False)
class PrequantizedMoEWeights(MoEWeightPack):
    """Codes with their scales."""


def dummy_moe_weights(
    *, num_local_experts: int, hidden: int, intermediate: int = 1, device: Any = "cpu"
) -> MoEWeightPack:
    """Float32 torch zeros in the shapes of a pack."""
    import torch

    options = {"dtype": torch.float32, "device": device}
    return MoEWeightPack(
        torch.zeros(num_local_experts, 2 * intermediate, hidden, **options),
        torch.zeros(num_local_experts, hidden, intermediate, **options),
    )
