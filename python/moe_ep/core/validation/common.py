"""Refuses what the records can express and the core does not compute. The core checks the rest."""

from __future__ import annotations

from typing import Any

from moe_ep import _core
from moe_ep.backends.mega.table import resolve_kernel
from moe_ep.config import FleetParams
from moe_ep.errors import MoEEpConfigError
from moe_ep.modes.config import AutoMegaMoeConfig, MegaConfig
from moe_ep.tensors import MoEEpTensors


def require_type(name: str, value: object, wanted: type) -> None:
    """Refuses a `value` that is no `wanted`."""
    if not isinstance(value, wanted):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a {wanted.__name__}.")


def _require_values(record: object, **available: Any) -> None:
    for name, wanted in available.items():
        value = getattr(record, name)
        if value is wanted or (isinstance(value, int | str) and value == wanted):
            continue
        shown = repr(value) if isinstance(value, int | float | str | None) else "given"
        raise MoEEpConfigError(
            f"{type(record).__name__}.{name} is {shown}, which is not available; "
            f"the choices are: {wanted!r}."
        )


def validate_mega_config(
    fleet_params: FleetParams, backend: MegaConfig, world_size: int
) -> AutoMegaMoeConfig:
    """Refuses sizes and options as a layer would, without weights. Returns the core's options."""
    require_type("fleet_params", fleet_params, FleetParams)
    require_type("backend", backend, MegaConfig)
    _require_values(backend, preprocess_weights=True, transformed_weights=None)
    kernel = resolve_kernel(backend)
    _require_values(kernel, spare_slots=0)
    _core.validate_config(fleet_params, kernel, world_size)
    return kernel


def validate_inputs(t: MoEEpTensors) -> None:
    """Refuses the inputs that the fused kernel would not read."""
    if isinstance(t, MoEEpTensors) and t.recv_count is t.num_tokens_per_expert is None:
        return
    require_type("t", t, MoEEpTensors)
    _require_values(t, recv_count=None, num_tokens_per_expert=None)
