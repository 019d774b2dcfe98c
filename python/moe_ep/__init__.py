"""An expert-parallel mixture-of-experts layer that runs in one kernel launch per rank."""

from moe_ep.config import BootstrapConfig, EpAlgorithm, EpLayout, FleetParams
from moe_ep.errors import (
    MoEEpArchError,
    MoEEpConfigError,
    MoEEpFaultToleranceUnsupportedError,
    MoEEpNotBuiltError,
    MoEEpRankEvictedError,
    MoEEpTransportError,
)
from moe_ep.modes.config import AutoMegaMoeConfig, MegaConfig
from moe_ep.tensors import MoEEpTensors
from moe_ep.weights import (
    MoEWeightPack,
    PrequantizedMoEWeights,
    UnquantizedMoEWeights,
    dummy_moe_weights,
)
