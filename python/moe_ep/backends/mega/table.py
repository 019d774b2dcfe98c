"""What each named config asks of the fused kernel."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from moe_ep.backends.mega import configs
from moe_ep.errors import MoEEpConfigError
from moe_ep.modes.config import AutoMegaMoeConfig, MegaConfig
from moe_ep.tensors import Tensor


@dataclass(frozen=True)
class Arithmetic:
    """The core's `Emulation`, with the weights' format and the routing weight's place."""

    weight_format: str
    activations: str = "none"
    combine: str = "none"
    route_weighting: str = "before_fc2"
    fc1_to_bf16: bool = False
    quantize_input: bool = True
    input_norm_const: float = 1.0
    fc1_activation_dequant_scale: float = 1.0
    fc2_activation_dequant_scale: float = 1.0
    fc1_alpha: Tensor | None = None
    fc2_alpha: Tensor | None = None
    fc1_norm_const: Tensor | None = None


@dataclass
class _Resolved(AutoMegaMoeConfig):
    arithmetic: Arithmetic = field(kw_only=True)


def _nvfp4(config: configs.Nvfp4CutedslMegaMoeConfig) -> Arithmetic:
    return Arithmetic(
        "nvfp4",
        activations="nvfp4",
        combine="none" if config.combine_dtype == "bf16" else config.combine_dtype,
        route_weighting="before_fc2" if config.apply_topk_in_fc1 else "in_combine",
        input_norm_const=config.input_norm_const,
        fc1_alpha=config.fc1_alpha,
        fc2_alpha=config.fc2_alpha,
        fc1_norm_const=config.fc1_norm_const,
    )


def _pull(config: configs.Sm90PullFp8MegaMoeConfig) -> Arithmetic:
    if config.fp8_scale_mode == "per_tensor":
        return Arithmetic(
            "fp8_tensor",
            activations=config.kind,
            fc1_activation_dequant_scale=config.fc1_activation_dequant_scale,
            fc2_activation_dequant_scale=config.fc2_activation_dequant_scale,
        )
    if config.kind != "fp8_e4m3":
        raise MoEEpConfigError(
            f"kind is {config.kind!r}, but activations in blocks of 128 are always e4m3; "
            "pass kind='fp8_e4m3' or fp8_scale_mode='per_tensor'."
        )
    return Arithmetic("fp8_block")


def _push(config: configs.Sm90PushFp8MegaMoeConfig) -> Arithmetic:
    fp8 = "fp8_grouped" if config.grouped_combine else "fp8"
    combine = fp8 if config.combine_dtype == "fp8" else "none"
    return Arithmetic("fp8_block", combine=combine, route_weighting="in_combine")


class _Row(NamedTuple):
    config: type[configs.NamedMegaMoeConfig]
    old_name: str
    arithmetic: Callable[[Any], Arithmetic]
    takes_codes: bool = True

    @property
    def name(self) -> str:
        return str(vars(self.config)["kernel_name"])


_TABLE = (
    _Row(configs.Bf16CutedslMegaMoeConfig, "bf16_cutedsl", lambda _: Arithmetic("bf16"), False),
    _Row(
        configs.DeepGemmMegaMoeConfig,
        "deep_gemm_mega",
        lambda _: Arithmetic("mxfp4", "mxfp8_e4m3", fc1_to_bf16=True),
    ),
    _Row(configs.Mxfp8CutedslMegaMoeConfig, "mxfp8_cutedsl", lambda c: Arithmetic("mxfp8", c.kind)),
    _Row(configs.Nvfp4CutedslMegaMoeConfig, "nvfp4_cutedsl", _nvfp4),
    _Row(configs.Sm90PullFp8MegaMoeConfig, "sm90_pull_fp8", _pull),
    _Row(configs.Sm90PushFp8MegaMoeConfig, "sm90_push_fp8", _push, False),
)
_BY_NAME = {name: row for row in _TABLE for name in (row.name, row.old_name)}

KERNEL_NAMES = ("auto", *(row.name for row in _TABLE))


def resolve_kernel(backend: MegaConfig) -> AutoMegaMoeConfig:
    """The options that the core builds `backend.megakernel` from."""
    config = backend.megakernel
    name = getattr(config, "kernel_name", "auto")
    if name not in (*KERNEL_NAMES, *_BY_NAME):
        raise KeyError(f"kernel_name is {name!r}; the choices are: {', '.join(KERNEL_NAMES)}.")
    row = _BY_NAME.get(name)
    wanted = row.config if row else AutoMegaMoeConfig
    if not isinstance(config, wanted):
        raise TypeError(f"megakernel is a {type(config).__name__}; pass a {wanted.__name__}.")
    if not backend.quantize_input and not (row and row.takes_codes):
        raise MoEEpConfigError(
            f"quantize_input is {backend.quantize_input!r}, but the kernel {name!r} takes only "
            "bf16 tokens; leave it at True."
        )
    if isinstance(config, AutoMegaMoeConfig):
        return config
    assert row is not None

    if name == row.old_name:
        message = f"kernel_name {name!r} is deprecated; use {row.name!r}."
        warnings.warn(message, DeprecationWarning, stacklevel=5)  # The caller of MoEEpLayer.
    config.validate()
    if getattr(config, "knobs", None) == "auto":
        raise MoEEpConfigError("knobs is 'auto', but this build has no tuner; pass None or a dict.")
    arithmetic = replace(row.arithmetic(config), quantize_input=backend.quantize_input)
    return _Resolved(
        config.intermediate_size,
        config.top_k,
        weight_format=arithmetic.weight_format,
        clamp=config.clamp,
        w13_order=config.w13_order,
        arithmetic=arithmetic,
    )
