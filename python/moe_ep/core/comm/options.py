"""Turns a transport's name, `FleetParams` and knobs into the options of the core's fleet."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from moe_ep import _core, algo_knobs
from moe_ep.algo_knobs import AlgoKnob, index_knobs
from moe_ep.config import (
    BootstrapConfig,
    EpAlgorithm,
    EpLayout,
    FleetParams,
    QuantType,
    require_type,
)
from moe_ep.core.libraries import MASKING_TRANSPORTS, TRANSPORTS
from moe_ep.errors import MoEEpConfigError, MoEEpFaultToleranceUnsupportedError, MoEEpNotBuiltError
from moe_ep.options import TIMEOUT_S


@dataclass(frozen=True)
class FleetOptions:
    """The core's `FleetOptions`."""

    transport: str = "peer"
    layout: str = "expert_major"
    format: str = "as_given"
    dtype_bytes: int = 2
    topology_capacity: int | None = None
    timeout_s: float = TIMEOUT_S
    nccl_comm: int = 0
    channels: int | None = None
    masks_ranks: bool = False

    def ranks(self, bootstrap: BootstrapConfig) -> int:
        """The W of the buffers' shapes and of L."""
        return self.topology_capacity or bootstrap.world_size


def transport_name(backend: object) -> str:
    """The name of a transport that is given by name or by config."""
    name = getattr(backend, "backend_name", backend)
    names = ", ".join(TRANSPORTS)
    choices = f"the choices are: {names}. A layer also takes a SplitConfig or a MegaConfig."
    if not isinstance(name, str):
        raise TypeError(
            f"backend is a {type(backend).__name__}, which is no name and has no backend_name; "
            + choices
        )
    if name not in TRANSPORTS:
        raise KeyError(f"backend is {name!r}; {choices}")
    return name


def layout_name(params: FleetParams) -> str:
    """How a fleet with these parameters lays out the rows that it receives."""
    if params.algorithm == EpAlgorithm.HIGH_THROUGHPUT:
        return "high_throughput"
    return "rank_major" if params.layout == EpLayout.RANK_MAJOR else "expert_major"


def read_options(params: FleetParams, backend: object, knobs: dict[type, Any]) -> FleetOptions:
    """The options that the last knob of each class asks for. The core has yet to check them."""
    require_type("fleet_params", params, FleetParams)
    transport = transport_name(backend)
    chosen: dict[str, Any] = {}
    if (knob := knobs.get(algo_knobs.FleetAlgoKnobQuantization)) and knob.quants:
        chosen["format"] = "fp8_power_of_two" if QuantType.UE8M0 in knob.quants else "fp8"
    if (knob := knobs.get(algo_knobs.FleetAlgoKnobTopologyCapacity)) and transport != "nccl_ep":
        chosen["topology_capacity"] = knob.n
    if (knob := knobs.get(algo_knobs.FleetAlgoKnobNumChannelsPerRank)) and transport == "nccl_ep":
        chosen["channels"] = knob.n
    masking = knobs.get(algo_knobs.FleetAlgoKnobFaultTolerance)
    chosen["masks_ranks"] = bool(masking and masking.enabled)
    if chosen["masks_ranks"] and transport not in MASKING_TRANSPORTS:
        raise MoEEpFaultToleranceUnsupportedError(
            f"FleetAlgoKnobFaultTolerance is enabled, but {transport!r} cannot mask a failed rank; "
            "use 'peer' or 'nixl_ep', or pass enabled=False, with which timeout_ms still sets the "
            "deadline."
        )
    if chosen["masks_ranks"] and params.algorithm != EpAlgorithm.LOW_LATENCY:
        raise MoEEpConfigError(
            "FleetAlgoKnobFaultTolerance is enabled, but algorithm is HIGH_THROUGHPUT; "
            "pass algorithm=EpAlgorithm.LOW_LATENCY, or leave the knob out."
        )
    return FleetOptions(transport, layout_name(params), dtype_bytes=params.dtype_bytes, **chosen)


def fleet_options(
    bootstrap: BootstrapConfig,
    params: FleetParams,
    backend: object,
    knobs: Iterable[AlgoKnob],
    timeout_s: float = FleetOptions.timeout_s,
) -> FleetOptions:
    """The options of a fleet that this build can make. A knob's deadline wins over `timeout_s`."""
    indexed = index_knobs(knobs, "Fleet")
    masking = indexed.get(algo_knobs.FleetAlgoKnobFaultTolerance)
    if masking and masking.timeout_ms > 0:
        timeout_s = masking.timeout_ms / 1000
    options = replace(read_options(params, backend, indexed), timeout_s=timeout_s)
    if options.transport == "nccl_ep" and bootstrap.nccl_comm is not None:
        options = replace(options, nccl_comm=bootstrap.nccl_comm)
    _core.validate_fleet(params, options, bootstrap.world_size)
    if (library := TRANSPORTS[options.transport]) is not None:
        found, detail = _core.probe(library)
        if not found:
            raise MoEEpNotBuiltError(f"backend is {options.transport!r}. {detail}")
    return options
