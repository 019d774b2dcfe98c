"""Checks for plug-ins and callers. They need no other rank, and read no tensor's values."""

from __future__ import annotations

from moe_ep import _core, algo_knobs
from moe_ep.config import BootstrapConfig, FleetParams, require_integer
from moe_ep.core.bootstrap_utils import bootstrap_ep_rank_world
from moe_ep.core.comm.options import read_options
from moe_ep.core.torch_support import HAVE_TORCH, has_process_group, torch
from moe_ep.errors import MoEEpArchError as MoEEpArchError
from moe_ep.errors import MoEEpConfigError as MoEEpConfigError
from moe_ep.tensors import Tensor
from moe_ep.weights import MoEWeightPack

_OLDEST_GPU = (8, 0)


def validate_arch_for_backend(backend: str) -> None:
    """Refuses a current GPU that is older than sm_80. Passes without a GPU."""
    if not (HAVE_TORCH and torch.cuda.is_available()):
        return
    if (found := torch.cuda.get_device_capability()) < _OLDEST_GPU:
        raise MoEEpArchError(
            f"The GPU is sm_{found[0]}{found[1]}, but {backend} needs sm_80 or later; "
            "choose another GPU, or the CPU."
        )


def validate_mega_arch() -> None:
    """`validate_arch_for_backend` for the mega path."""
    validate_arch_for_backend("the mega path")


def validate_bootstrap_process_group_ready(bootstrap: BootstrapConfig) -> None:
    """Refuses a `process_group` while torch.distributed is not running."""
    if bootstrap.process_group is not None and not has_process_group():
        raise MoEEpConfigError(
            "process_group is given, but torch.distributed is not initialized; "
            "call torch.distributed.init_process_group first."
        )


def validate_bootstrap_world_size(bootstrap: BootstrapConfig) -> None:
    """Refuses a rank or world size other than the process group's. Passes while there is none."""
    validate_bootstrap_process_group_ready(bootstrap)
    rank, world_size = bootstrap_ep_rank_world(bootstrap)
    group = "the default process group" if bootstrap.process_group is None else "process_group"
    for name, found in (("world_size", world_size), ("rank", rank)):
        if (given := getattr(bootstrap, name)) != found:
            raise MoEEpConfigError(
                f"BootstrapConfig.{name} is {given}, but in {group} it is {found}; "
                "pass that, or the layer's own process_group."
            )


def ensure_bootstrap_dist_validated(bootstrap: BootstrapConfig) -> None:
    """`validate_bootstrap_world_size`, for a caller that asks again once the group exists."""
    validate_bootstrap_world_size(bootstrap)


def validate_fleet_params(
    params: FleetParams,
    backend: object,
    world_size: int,
    quant: algo_knobs.FleetAlgoKnobQuantization | None = None,
    topology_capacity: int | None = None,
    fault_tolerance: algo_knobs.FleetAlgoKnobFaultTolerance | None = None,
) -> None:
    """Refuses sizes and knobs that a fleet of `world_size` ranks over `backend` cannot have."""
    require_integer("world_size", world_size, 1)
    knobs: list[algo_knobs.AlgoKnob] = [
        knob for knob in (quant, fault_tolerance) if knob is not None
    ]
    if topology_capacity is not None:
        require_integer("topology_capacity", topology_capacity, 1)
        knobs.append(algo_knobs.FleetAlgoKnobTopologyCapacity(topology_capacity))
    options = read_options(params, backend, algo_knobs.index_knobs(knobs, "Fleet"))
    _core.validate_fleet(params, options, world_size)


def validate_fleet_weights(weights: MoEWeightPack, params: FleetParams, world_size: int) -> None:
    """Refuses a pack that does not hold one rank's experts, at the fleet's hidden size."""
    local, hidden = even_share(params, world_size), params.token_hidden_size
    if not isinstance(weights, MoEWeightPack):
        raise MoEEpConfigError(f"weights is a {type(weights).__name__}; pass a MoEWeightPack.")
    # A column of w13 holds one code, two FP4 codes or eight INT4 codes.
    for name, axis, sizes in (("w13", 2, (hidden, hidden / 2, hidden / 8)), ("w2", 1, (hidden,))):
        shape = _shape(name, getattr(weights, name), 3)
        if shape[0] != local:
            raise MoEEpConfigError(
                f"{name} has shape {shape}, but num_experts is {params.num_experts} and world_size "
                f"is {world_size}; pass this rank's {local} experts."
            )
        if shape[axis] not in sizes:
            raise MoEEpConfigError(
                f"{name} has shape {shape}, but token_hidden_size is {hidden}; "
                "pass w13 as [L, 2I, H] and w2 as [L, H, I]."
            )


def validate_mega_fleet_params(
    params: FleetParams,
    world_size: int,
    *,
    intermediate_size: int,
    top_k: int,
    alignment: int = 128,
) -> None:
    """Refuses experts that the ranks cannot share, and widths that `alignment` does not divide."""
    even_share(params, world_size)
    require_integer("top_k", top_k, 1)
    require_integer("alignment", alignment, 1)
    require_multiple("token_hidden_size", params.token_hidden_size, alignment)
    require_multiple("intermediate_size", intermediate_size, alignment)


def require_multiple(name: str, width: int, multiple: int) -> None:
    """Refuses a width that needs padding."""
    require_integer(name, width, 1)
    if width % multiple:
        raise MoEEpConfigError(
            f"{name} is {width}, which is not a multiple of {multiple}; "
            f"pad it with zeros to {width + -width % multiple}."
        )


def validate_split_forward_inputs(
    hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor, fleet_params: FleetParams
) -> None:
    """Refuses a batch whose shapes do not fit the fleet, or each other."""
    _validate_batch(hidden_states, topk_ids, topk_weights, fleet_params, packed=False)


def validate_mega_forward_inputs(
    hidden_states: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    fleet_params: FleetParams,
    *,
    top_k: int,
    quantize_input: bool,
    scales: Tensor | None = None,
) -> None:
    """As for the split path, with K `top_k`. Codes need `scales`, and may be two to a byte."""
    _validate_batch(hidden_states, topk_ids, topk_weights, fleet_params, packed=not quantize_input)
    if topk_ids.shape[1] != top_k:
        raise MoEEpConfigError(
            f"topk_ids has shape {list(topk_ids.shape)}, but top_k is {top_k}; "
            "pass that many routes, with -1 in the unused ones."
        )
    if not quantize_input and scales is None:
        raise MoEEpConfigError(
            "scales is None, but quantize_input is False; pass the scales of the tokens' codes."
        )


def _validate_batch(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, params: FleetParams, *, packed: bool
) -> None:
    tokens, width = _shape("hidden_states", x, 2)
    ids, weights = _shape("topk_ids", topk_ids, 2), _shape("topk_weights", topk_weights, 2)
    if tokens > params.max_tokens_per_rank:
        raise MoEEpConfigError(
            f"hidden_states has {tokens} tokens, but max_tokens_per_rank is "
            f"{params.max_tokens_per_rank}; split the batch, or raise that on every rank."
        )
    if params.token_hidden_size not in ((width, 2 * width) if packed else (width,)):
        raise MoEEpConfigError(
            f"hidden_states has shape {[tokens, width]}, but token_hidden_size is "
            f"{params.token_hidden_size}; pass rows of that width."
        )
    if ids[0] != tokens:
        raise MoEEpConfigError(
            f"topk_ids has {ids[0]} rows, but hidden_states has {tokens}; pass one for each token."
        )
    if weights != ids:
        raise MoEEpConfigError(
            f"topk_weights has shape {weights}, but topk_ids has {ids}; pass the same shape."
        )


def even_share(params: FleetParams, world_size: int) -> int:
    """Each rank's number of experts, for what needs the ranks to divide them."""
    require_integer("world_size", world_size, 1)
    if params.num_experts % world_size:
        raise MoEEpConfigError(
            f"num_experts is {params.num_experts}, which world_size {world_size} does not divide; "
            "choose a number of ranks that divides it."
        )
    return params.num_experts // world_size


def _shape(name: str, tensor: Tensor, dimensions: int) -> list[int]:
    if not hasattr(tensor, "shape"):
        raise MoEEpConfigError(f"{name} is a {type(tensor).__name__}; pass a tensor.")
    shape = list(tensor.shape)
    if len(shape) != dimensions:
        raise MoEEpConfigError(f"{name} has shape {shape}; pass {dimensions} dimensions.")
    return shape
