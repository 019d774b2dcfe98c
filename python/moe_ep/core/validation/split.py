"""Checks a fleet's arguments without any other rank, or the transport's library."""

from __future__ import annotations

from moe_ep import _core
from moe_ep.algo_knobs import (
    AlgoKnob,
    FleetAlgoKnobFaultTolerance,
    FleetAlgoKnobQuantization,
    FleetAlgoKnobTopologyCapacity,
    index_knobs,
)
from moe_ep.config import FleetParams, require_integer
from moe_ep.core.comm.options import read_options


def validate_fleet_params(
    params: FleetParams,
    backend: object,
    world_size: int,
    quant: FleetAlgoKnobQuantization | None = None,
    topology_capacity: int | None = None,
    fault_tolerance: FleetAlgoKnobFaultTolerance | None = None,
) -> None:
    """Refuses sizes and knobs that a fleet of `world_size` ranks over `backend` cannot have."""
    require_integer("world_size", world_size, 1)
    knobs: list[AlgoKnob] = [knob for knob in (quant, fault_tolerance) if knob is not None]
    if topology_capacity is not None:
        require_integer("topology_capacity", topology_capacity, 1)
        knobs.append(FleetAlgoKnobTopologyCapacity(topology_capacity))
    options = read_options(params, backend, index_knobs(knobs, "Fleet"))
    _core.validate_fleet(params, options, world_size)
