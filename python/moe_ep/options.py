"""The options of the built-in experts. A layer reads and checks them once, when it is built."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

TIMEOUT_S = 60.0


@dataclass
class ExpertOptions:
    """What the mega path and the split path both take.

    Where `activation`, `clamp`, `apply_weight_on_input` or `w13_order` is None, the weights decide.
    If they do not say, the experts are SwiGLU, weighted on their output, with gate rows first. A
    setting that contradicts the weights is refused.

    Attributes:
        intermediate_size: I, the width after the activation.
        weight_format: None (as given), or a format of `MoEWeightPack` to convert the weights to.
        activation_format: "bf16", "fp8", or "auto": FP8 for FP8 weights, else bf16.
        activation: "swiglu", "swiglu_oai", "relu2" (which has no gate), "situ" or "geglu".
        clamp: Limits gate from above, and up on both sides, before the activation. Unless it
            or the weights set one, there is no limit, or 7 for "swiglu_oai".
        apply_weight_on_input: The routing weight multiplies an expert's input, not its output.
        w13_order: "gate_up", "up_gate" or "interleaved".
        batch_invariant: Asks that a token's bits depend on neither the other tokens nor the number
            of ranks. Without it, Hopper sums calls of a few tokens in a quicker order.
        max_sms: SMs (worker threads on the CPU) that the layer may take.
        timeout_s: The deadline of every wait on a peer.
    """

    intermediate_size: int
    kernel_name: str = ""
    weight_format: str | None = None
    activation_format: str = "auto"
    activation: str | None = None
    clamp: float | None = None
    apply_weight_on_input: bool | None = None
    w13_order: str | None = field(default=None, kw_only=True)
    batch_invariant: bool = False
    max_sms: int | None = None
    timeout_s: float = TIMEOUT_S


@dataclass
class MegaSizes:
    """The first two fields of every built-in mega kernel's config."""

    intermediate_size: int
    top_k: int


@dataclass
class AutoMegaMoeConfig(ExpertOptions, MegaSizes):
    """The best fused kernel for this device and these weights. See `ExpertOptions` too.

    Attributes:
        top_k: K, the routes of each token.
        spare_slots: Room on each rank for replicas of experts. See docs/balancing.md.
        knobs: A dict, None (the knob cache, else defaults) or "auto". See docs/tuning.md.
        combine_dtype: "bf16", or "fp8", in which results return in half the bytes, less exactly.
    """

    kernel_name: str = "auto"
    spare_slots: int = 0
    knobs: dict[str, Any] | str | None = field(default=None, kw_only=True)
    combine_dtype: str = field(default="bf16", kw_only=True)


@dataclass
class AutoExpertsConfig(ExpertOptions):
    """The fused kernel's experts on the split path. See `ExpertOptions` too.

    `batch_invariant` always holds in the expert-major layout. The others refuse True.

    Attributes:
        top_k: None takes K from each call. The layouts that sum for each rank then allocate in
            the first call with each K.
    """

    kernel_name: str = "auto_experts"
    top_k: int | None = field(default=None, kw_only=True)
