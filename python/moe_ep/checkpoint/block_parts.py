"""Reads what an MoE block holds beside its routed experts, and refuses any other tensor in it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import torch

from moe_ep.checkpoint.encodings import VALUES
from moe_ep.checkpoint.families import find_family
from moe_ep.checkpoint.files import Checkpoint
from moe_ep.checkpoint.layouts import Block, find_shared
from moe_ep.checkpoint.model_config import MoEModelConfig
from moe_ep.checkpoint.reader import Reader
from moe_ep.checkpoint.routers import BlockRule
from moe_ep.checkpoint.settings import Settings
from moe_ep.weights import Formula, MoEWeightPack

# Each part's names below the prefix of the routed experts.
_ROUTER = (
    *("gate.weight", "router.weight", "router.gate.weight", "gate.wg.weight"),
    *("moe.gate.weight", "block_sparse_moe.router.layer.weight"),
)
_CORRECTION = (
    *(f"{owner}e_score_correction_bias" for owner in ("gate.", "", "experts.")),
    *(f"{owner}moe_statics.e_score_correction_bias" for owner in ("gate.", "")),
    *("expert_bias", "moe.router_bias", "gate.bias"),
)
_SHARED = ("shared_experts.", "shared_expert.", "shared_mlp.", "share_expert.")
_TABLE = "gate.tid2eid"
_INTEGERS = ("I32", "I64")


@dataclass(frozen=True)
class BlockParts:
    """H is the model's width, and `latent` has the projections to the experts' width and back."""

    router: torch.Tensor  # [E, H]
    logit_bias: torch.Tensor | None
    correction_bias: torch.Tensor | None
    table: torch.Tensor | None  # [vocabulary, K]: each token's experts.
    latent: tuple[torch.Tensor, torch.Tensor] | None
    shared: MoEWeightPack | None
    shared_gate: torch.Tensor | None  # [1, H]


class PartReader:
    """Notes which of the block's tensors have not been read."""

    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, routed: Block, device: torch.device
    ) -> None:
        self._checkpoint, self._settings, self._device = checkpoint, settings, device
        self._prefix = routed.prefix
        # In two layouts the prefix is the whole layer's, and the stems begin with the block's name.
        owner = routed.layout.w2.split(".")[0]
        scope = self._prefix if owner == "experts" else f"{self._prefix}{owner}."
        stems = (*routed.layout.w13, routed.layout.w2)
        experts = tuple(self._prefix + stem.split("{}")[0] for stem in stems)
        self._unread = {
            name
            for name in checkpoint.tensor_files
            if name.startswith(scope) and not name.startswith(experts)
        }

    def read(
        self, rule: BlockRule, config: MoEModelConfig, ignore_keys: Collection[str]
    ) -> BlockParts:
        """The parts that `rule` calls for, on the device."""
        experts, width = config.num_experts, config.hidden_size
        hidden = self._settings.size("hidden_size") if rule.latent else width
        latent = None
        if rule.latent and self._settings.get("moe_latent_size") is not None:
            down = self._tensor(("fc1_latent_proj.weight",), width, hidden)
            latent = down, self._tensor(("fc2_latent_proj.weight",), hidden, width)
        hashed = rule.hashed and self._prefix + _TABLE in self._checkpoint.tensor_files
        corrected, gate = rule.biased and not hashed, ("shared_expert_gate.weight",)
        parts = BlockParts(
            router=self._tensor(_ROUTER, experts, hidden),
            logit_bias=self._tensor(("router.bias",), experts) if rule.logit_bias else None,
            correction_bias=self._tensor(_CORRECTION, experts) if corrected else None,
            table=self._table(config) if hashed else None,
            latent=latent,
            shared=self._shared(rule, config, hidden, ignore_keys) if rule.shared else None,
            shared_gate=self._tensor(gate, 1, hidden) if rule.shared and rule.shared_gate else None,
        )
        for name in sorted(self._unread):
            if 0 not in self._checkpoint.tensor(name).get_shape():
                raise self._checkpoint.error(
                    f"{name} is in the MoE block, and what it does there is not known. Build a "
                    "layer from load_experts, and keep the rest of the model's own block."
                )
        return parts

    def _tensor(
        self, members: tuple[str, ...], *shape: int, dtypes: Collection[str] = VALUES
    ) -> torch.Tensor:
        names = [self._prefix + member for member in members]
        name = next((name for name in names if name in self._checkpoint.tensor_files), names[0])
        stored = self._checkpoint.tensor(name)
        if stored.get_dtype() not in dtypes or stored.get_shape() not in ([*shape], [1, *shape]):
            raise self._checkpoint.error(
                f"{name} is {stored.get_dtype()} {stored.get_shape()}, but the config calls for "
                f"{' or '.join(dtypes)} {list(shape)}. Use an edition that leaves it unquantised, "
                "or correct the config."
            )
        self._unread.discard(name)
        tensor: torch.Tensor = stored[...].reshape(shape)
        if not tensor.isfinite().all():
            raise self._checkpoint.error(f"{name} is not finite. Download or save the model again.")
        return tensor.to(self._device, copy=True)

    def _table(self, config: MoEModelConfig) -> torch.Tensor:
        shape = self._settings.size("vocab_size"), config.top_k
        table = self._tensor((_TABLE,), *shape, dtypes=_INTEGERS)
        if len(wrong := table[(table < 0) | (table >= config.num_experts)]):
            raise self._checkpoint.error(
                f"{self._prefix}{_TABLE} holds {int(wrong[0])}, but there are {config.num_experts} "
                "experts. Download or save the model again."
            )
        return table

    def _shared(
        self, rule: BlockRule, config: MoEModelConfig, hidden: int, ignore_keys: Collection[str]
    ) -> MoEWeightPack:
        checkpoint = self._checkpoint
        found = (find_shared(checkpoint, self._prefix + name) for name in _SHARED)
        if (block := next(filter(None, found), None)) is None:
            raise checkpoint.error(
                f"{self._prefix}{_SHARED[0]}* is missing. Download or save the model again."
            )
        reader = Reader(checkpoint, block, [0], ignore_keys)
        if reader.hidden != hidden or (block.layout.parts == 1) != (config.activation == "relu2"):
            raise checkpoint.error(
                f"{block.prefix}* is no {config.activation} expert of hidden size {hidden}. "
                "Correct the config, or download the model again."
            )
        # Some families fix SiLU for their routed experts, and read hidden_act for the shared one.
        family, named = find_family(self._settings), self._settings.get("hidden_act")
        fixed = family and not family.activation_keys and config.activation == "swiglu"
        if fixed and named not in (None, "silu", "swish"):
            raise checkpoint.error(
                f"config.json sets hidden_act to {named!r}, which only {block.prefix}* would "
                "apply. Build a layer from load_experts, and keep the model's shared expert."
            )
        self._unread = {name for name in self._unread if not name.startswith(block.prefix)}
        return MoEWeightPack(
            **reader.tensors(False, self._device),
            format=reader.format,
            w13_order="gate_up",
            formula=Formula(config.activation, config.clamp if rule.shared_clamp else None),
        )
