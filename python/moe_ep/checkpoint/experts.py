"""Copies one rank's experts from a checkpoint into a weight pack."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Set
from typing import TYPE_CHECKING

from moe_ep.checkpoint.families import ANONYMOUS, Family, find_family, model_name
from moe_ep.checkpoint.files import Checkpoint
from moe_ep.checkpoint.formulas import read_formula, refuse_contradiction
from moe_ep.checkpoint.layouts import CODES, EMPTY, Block, config_layer, find_block
from moe_ep.checkpoint.quantization import Quantization
from moe_ep.checkpoint.settings import Settings
from moe_ep.config import BootstrapConfig, require_integer, require_type
from moe_ep.core.launcher import resolve_device
from moe_ep.errors import MoEEpConfigError
from moe_ep.placement import first_experts
from moe_ep.weights import W13_ORDERS, Formula, MoEWeightPack

if TYPE_CHECKING:
    import torch


def load_experts(
    model: str | os.PathLike[str] | Checkpoint,
    layer: int,
    rank: int = 0,
    world_size: int = 1,
    device: torch.device | str | int = "cpu",
    *,
    experts: Iterable[int] | None = None,
    mtp: bool = False,
    formula: Formula | None = None,
    w13_order: str | None = None,
    ignore_keys: Collection[str] = (),
) -> MoEWeightPack:
    """Reads one rank's routed experts of one layer, in the format that they were saved in.

    Only the shards that hold those experts are downloaded, and only their bytes are read.

    Args:
        model: A folder or a Hugging Face hub id, with config.json and safetensors files.
        layer: The layer's number in the tensors' names.
        rank: It gets its share of the E experts, in order. The first E % world_size ranks get one
            more than the others, and a rank with none gets one empty slot.
        world_size: The number of ranks.
        device: Where the torch tensors of the pack are put. Under a launcher, "cuda" is the local
            rank's GPU.
        experts: The ids to read instead of a rank's share, in any order and with any repeats.
            -1 gives an empty slot of zeros, so a row of `layer.placement` will do.
        mtp: `layer` counts the layers of the multi-token prediction head.
        formula: What the experts compute, where the model's family and config do not establish it.
        w13_order: How the rows of a fused gate and up tensor lie, where the model's family is
            unknown. The pack keeps that order.
        ignore_keys: Unknown keys of the quantisation config that do not affect the experts.

    Returns:
        A pack with its scales, biases, experts' ids and formula. Without `w13_order`, gate rows
        come before up rows however they were stored. fp16 is widened to float32. Where no
        kernel reads the saved format as it is, the pack has a wider one, with a warning.

    Raises:
        MoEEpConfigError: A file or tensor is missing or damaged, the layer is dense, the format
            or formula is unknown or not supported, or `formula` or `w13_order` contradicts a known
            family's.
    """
    from moe_ep.checkpoint.reader import Reader  # It needs torch, which the package does not.

    require_integer("layer", layer, 0)
    BootstrapConfig(world_size, rank)
    if experts is not None and world_size != 1:
        raise MoEEpConfigError(
            f"experts is given beside world_size={world_size}, and each chooses the experts. "
            "Pass either experts, or rank and world_size."
        )
    check_load_options(mtp, formula, w13_order, ignore_keys)
    target = usable_device(device)
    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model)
    settings = Settings(checkpoint, config_layer(checkpoint, layer, mtp))
    family = find_family(settings)
    # The config comes first, as it gives the cause of tensors that fit no layout.
    Quantization(checkpoint, quantized=False, ignored=ignore_keys)
    block = find_block(checkpoint, layer, mtp)
    if formula is not None:
        refuse_contradiction(settings, formula)
    formula = formula or read_formula(settings)
    if formula and (formula.activation == "relu2") != (block.layout.parts == 1):
        raise checkpoint.error(
            f"its experts have {'no' if block.layout.parts == 1 else 'a'} gate, which does not fit "
            f"the activation {formula.activation}. Correct the config or the formula."
        )
    interleaved = _is_interleaved(settings, family, block, w13_order)
    if experts is None:
        ids = first_experts(block.count, world_size, rank)
    else:
        ids = tuple(_listed(checkpoint, block.count, experts))
    reader = Reader(checkpoint, block, ids, ignore_keys)
    return MoEWeightPack(
        **reader.tensors(interleaved, target),
        format=reader.format,
        expert_ids=ids,
        w13_order=w13_order or "gate_up",
        formula=formula,
    )


def check_load_options(
    mtp: object, formula: object, w13_order: object, ignore_keys: object
) -> None:
    """Refuses values of the wrong kind."""
    require_type("mtp", mtp, bool)
    if formula is not None:
        require_type("formula", formula, Formula)
    if w13_order not in (None, *W13_ORDERS):
        raise MoEEpConfigError(f"w13_order is {w13_order!r}. Pass one of {', '.join(W13_ORDERS)}.")
    if isinstance(ignore_keys, str) or not isinstance(ignore_keys, Collection):
        raise MoEEpConfigError(f"ignore_keys is {ignore_keys!r}. Give a list of keys.")


def _is_interleaved(
    settings: Settings, family: Family | None, block: Block, stated: str | None
) -> bool:
    """Whether the rows of gate and up are to be taken apart."""
    if not block.layout.fused:
        if stated not in (None, "gate_up"):
            raise settings.error(
                f"w13_order is {stated!r}, but no tensor holds both gate and up. Leave it out."
            )
        return False
    if stated is not None and (family is None or family is ANONYMOUS):
        return False
    if family is None:
        raise settings.error(
            f"{model_name(settings)} is not a known family, so the order of the rows in "
            f"{block.name(block.layout.w13[0], CODES, 0)} is unknown. Pass w13_order: "
            f"{', '.join(map(repr, W13_ORDERS))}."
        )
    as_gpt_oss = family is ANONYMOUS and block.suffixes[block.layout.w2][CODES] == "_blocks"
    interleaved = block.layout.interleaved or family.interleaved or as_gpt_oss
    if stated not in (None, known := "interleaved" if interleaved else "gate_up"):
        raise settings.error(
            f"w13_order is {stated!r}, but {model_name(settings)} stores its rows as {known!r}. "
            "Leave it out. The pack then has gate rows first, and says so."
        )
    return interleaved and stated is None


def _listed(checkpoint: Checkpoint, count: int, experts: Iterable[int]) -> list[int]:
    values = experts.tolist() if hasattr(experts, "tolist") else experts
    if not isinstance(values, Iterable) or isinstance(values, (Set, bytes)):
        raise MoEEpConfigError(f"experts is {experts!r}. Give a list of experts' ids, in order.")
    ids = []
    for value in values:
        number = value.tolist() if hasattr(value, "tolist") else value
        if type(number) is not int or not EMPTY <= number < count:
            raise checkpoint.error(
                f"experts holds {number!r}. Give ids from 0 to {count - 1}, or -1 for no expert."
            )
        ids.append(number)
    if not ids:
        raise MoEEpConfigError("experts is empty. Give at least one id, or -1 for an empty slot.")
    return ids


def usable_device(device: torch.device | str | int) -> torch.device:
    """`device`, with its index. Refuses one that torch cannot use."""
    import torch

    resolved = resolve_device(device)
    try:
        return torch.empty(0, device=resolved).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise MoEEpConfigError(
            f"device is {device!r}, which PyTorch cannot use ({str(error).splitlines()[0]}). "
            "Pass 'cpu', or a GPU that exists."
        ) from error
