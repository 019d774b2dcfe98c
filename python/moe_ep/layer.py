"""Picks the layer for a back end."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from moe_ep.config import BootstrapConfig, FleetParams
from moe_ep.errors import MoEEpNotBuiltError
from moe_ep.modes.config import MegaConfig
from moe_ep.modes.mega_layer import MoEEpMegaLayer
from moe_ep.weights import MoEWeightPack

_SPLIT_BACKENDS = ("nccl_ep", "nixl_ep", "peer")
_CHOICES = "the choices are: MegaConfig(megakernel=AutoMegaMoeConfig(intermediate_size, top_k))."


def MoEEpLayer(
    bootstrap: BootstrapConfig,
    fleet_params: FleetParams,
    weights: MoEWeightPack,
    fleet_knobs: Iterable[object] = (),
    backend: MegaConfig | str = "nccl_ep",
) -> MoEEpMegaLayer:
    """Builds this rank's part of a layer. Collective; see `MoEEpMegaLayer`."""
    if isinstance(backend, MegaConfig):
        if tuple(fleet_knobs):
            warnings.warn("fleet_knobs have no effect on the mega path.", UserWarning, stacklevel=2)
        return MoEEpMegaLayer(bootstrap, fleet_params, weights, backend)
    kind = type(backend).__name__
    if hasattr(backend, "kernel_name"):
        raise TypeError(f"backend is a bare {kind}; wrap it as MegaConfig(megakernel={kind}(...)).")
    if not isinstance(backend, str):
        raise TypeError(f"backend is a {kind}; {_CHOICES}")
    if backend in _SPLIT_BACKENDS:
        raise MoEEpNotBuiltError(f"backend is {backend!r}, which is not in this build; {_CHOICES}")
    raise KeyError(f"backend is {backend!r}; {_CHOICES}")
