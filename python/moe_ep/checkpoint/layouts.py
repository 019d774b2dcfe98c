"""How checkpoints name routed experts' tensors. A new layout is a row here."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from moe_ep.checkpoint.encodings import SUPPORTED
from moe_ep.checkpoint.files import Checkpoint
from moe_ep.checkpoint.model_config import EXPERT_COUNT_KEYS
from moe_ep.checkpoint.settings import Settings
from moe_ep.errors import MoEEpConfigError


@dataclass(frozen=True)
class Layout:
    """The stems of tensor names below an MoE block. Those without `{}` stack all experts."""

    w13: tuple[str, ...]  # Gate then up, or one tensor that holds all parts.
    w2: str
    parts: int = 2  # 1 where there is no gate.
    interleaved: bool = False  # Even rows of the fused tensor are the gate's.
    single: bool = False  # There is one expert, without a number or an axis.

    @property
    def fused(self) -> bool:
        """Whether one tensor holds both gate and up."""
        return len(self.w13) < self.parts

    @property
    def stacked(self) -> bool:
        """Whether one tensor holds all experts."""
        return "{}" not in self.w2 and not self.single


LAYOUTS = (
    # Qwen3-MoE, DeepSeek-V3, GLM, Kimi K2, OLMoE
    Layout(("experts.{}.gate_proj", "experts.{}.up_proj"), "experts.{}.down_proj"),
    # Mixtral, DeepSeek-V4, Kimi K3
    Layout(("experts.{}.w1", "experts.{}.w3"), "experts.{}.w2"),
    # transformers 5, gpt-oss; transposed in Llama 4 and Qwen3-VL, which the shapes reveal
    Layout(("experts.gate_up_proj",), "experts.down_proj"),
    # Granite-MoE
    Layout(("block_sparse_moe.input_linear",), "block_sparse_moe.output_linear"),
    # Step-3
    Layout(("moe.gate_proj", "moe.up_proj"), "moe.down_proj"),
    # Aria, transposed
    Layout(("experts.fc1",), "experts.fc2"),
    # Inkling
    Layout(("experts.w13_weight",), "experts.w2_weight", interleaved=True),
    # Nemotron, as shipped and as transformers 5 holds it
    Layout(("experts.{}.up_proj",), "experts.{}.down_proj", parts=1),
    Layout(("experts.up_proj",), "experts.down_proj", parts=1),
)

# A block's shared experts are stored as one wide expert. These stems are below its own name.
SHARED_LAYOUTS = (
    Layout(("gate_proj", "up_proj"), "down_proj", single=True),
    Layout(("linear_gate", "up_proj"), "down_proj", single=True),
    Layout(("w1", "w3"), "w2", single=True),
    Layout(("gate_up_proj",), "down_proj", single=True),
    Layout(("up_proj",), "down_proj", parts=1, single=True),
)

EMPTY = -1  # In place of an expert's id.
CODES, SCALE, GLOBAL_SCALE, BIAS = "codes", "scale", "global scale", "bias"
ZEROS, GROUP_INDEX = "zero points", "group index"
GPTQ = ".qweight"  # Also AWQ's. Their tensors are transposed.
RECIPROCAL = ".weight_global_scale"  # compressed-tensors divides by it. All other scales multiply.

# What follows a stem in the name of each of a matrix's tensors.
_SUFFIXES = {
    CODES: (".weight", "", ".weight_packed", "_blocks", GPTQ),
    SCALE: (
        *(".weight_scale_inv", "_scale_inv", ".scale"),  # DeepSeek
        *(".weight_scale", "_weight_scale"),  # compressed-tensors, modelopt
        *("_scales", ".scales"),  # gpt-oss, GPTQ
    ),
    GLOBAL_SCALE: (".weight_scale_2", "_weight_scale_2", RECIPROCAL),
    BIAS: (".bias", "_bias"),
    ZEROS: (".qzeros", ".weight_zero_point"),
    GROUP_INDEX: (".g_idx", ".weight_g_idx"),
}

# Tensors among the experts that do not change what the experts compute. The layer scales
# activations as it runs, so it needs no calibrated scales for them.
_IGNORED = (
    *("e_score_correction_bias", "weight_shape"),
    *("input_scale", "input_global_scale", "activation_scale"),
)

_UNSUPPORTED = {
    "pre_quant_scale": "smoothed inputs, and no kernel scales a token for each expert",
}

# "experts" must be a whole component, which leaves out shared_experts.
_ROUTED = re.compile(
    r"(?P<block>(?P<owner>(?:.+\.)?(?:layers|blocks|mtp_layers|mtp))\.(?P<layer>\d{1,9})\.(?:.+\.)?)"
    r"(?P<member>(?:experts|block_sparse_moe\.(?:in|out)put_linear|moe\.(?:gate|up|down)_proj)\..+)"
)
# These number layers of their own from 0.
_MTP = re.compile(r"\bmtp(_layers)?\b")
_OTHER_MODELS = re.compile(r"\b(talker|visual|vision_\w+|audio_\w+)\b")
_EXPERT_NUMBER = re.compile(r"^experts\.(\d{1,9})\.")


class Place(NamedTuple):
    """Where in a model some experts are."""

    layer: int
    is_mtp: bool = False
    is_shared: bool = False


class ExpertTensor(NamedTuple):
    """What a tensor's name says of it."""

    place: Place
    expert: int | None  # None if it stacks them all.
    matrices: tuple[str, ...]  # Of "gate", "up" and "down". Empty if the stem is not known.
    suffix: str
    role: str | None  # None if the suffix is not known.


_ROLES = {suffix: role for role, suffixes in _SUFFIXES.items() for suffix in suffixes}
_MATRICES = {
    stem.replace("{}.", ""): matrices
    for layout in LAYOUTS
    if layout.parts == 2
    for stem, matrices in zip(
        (*layout.w13, layout.w2),
        [("gate", "up"), ("down",)] if layout.fused else [("gate",), ("up",), ("down",)],
        strict=True,
    )
} | {"experts.w13": ("gate", "up")}  # vLLM takes Mixtral's fused, too.
_STEM = re.compile("|".join(map(re.escape, sorted(_MATRICES, key=len, reverse=True))))
_SHARED = re.compile(r"\.shared_experts?\.")


def expert_tensor(name: str) -> ExpertTensor | None:
    """None unless the name is among a layer's experts."""
    name = name.replace(".base_layer.", ".")  # PEFT adds this.
    name, is_shared = _SHARED.subn(".experts.0.", name)
    match = _ROUTED.fullmatch(name)
    if not match or _OTHER_MODELS.search(match["owner"]) or name.endswith(_IGNORED):
        return None
    number = _EXPERT_NUMBER.match(match["member"])
    member = _EXPERT_NUMBER.sub("experts.", match["member"])
    place = Place(int(match["layer"]), bool(_MTP.search(match["owner"])), bool(is_shared))
    expert = int(number[1]) if number else None
    if not (stem := _STEM.match(member)):
        return ExpertTensor(place, expert, (), member, None)
    suffix = member[stem.end() :]
    return ExpertTensor(place, expert, _MATRICES[stem[0]], suffix, _ROLES.get(suffix))


@dataclass(frozen=True)
class Block:
    """One layer's routed experts, or its shared one."""

    prefix: str
    layout: Layout
    suffixes: dict[str, dict[str, str]]  # By stem, for each kind of tensor that it has.
    count: int

    def name(self, stem: str, role: str, expert: int) -> str:
        """The tensor that holds this part of an expert's matrix."""
        return self.prefix + stem.format(expert) + self.suffixes[stem][role]


def routed_tensors(checkpoint: Checkpoint, mtp: bool = False) -> dict[int, dict[str, list[str]]]:
    """Names of routed experts' tensors by layer and block, from the index alone.

    With `mtp`, they are those of the multi-token prediction head.
    """
    main: dict[int, dict[str, list[str]]] = {}
    head: dict[int, dict[str, list[str]]] = {}
    for match in filter(None, map(_ROUTED.fullmatch, checkpoint.tensor_files)):
        if not (_OTHER_MODELS.search(match["owner"]) or match["member"].endswith(_IGNORED)):
            layers = head if _MTP.search(match["owner"]) else main
            blocks = layers.setdefault(int(match["layer"]), {})
            blocks.setdefault(match["block"], []).append(match["member"])
    if not (main or (mtp and head)):
        raise checkpoint.error("no layer has routed experts in a known layout. Give an MoE model.")
    if mtp and not head:  # DeepSeek-V3 and GLM number theirs on from the last layer.
        depth = Settings(checkpoint).size("num_hidden_layers")
        head = {layer - depth: blocks for layer, blocks in main.items() if layer >= depth}
    return head if mtp else main


def find_block(checkpoint: Checkpoint, layer: int, mtp: bool = False) -> Block:
    """Recognises a layer's experts by name, so that a refusal costs no shard's download."""
    prefix, members = _members(checkpoint, layer, mtp)
    layout, suffixes = _recognise(checkpoint, prefix, members, LAYOUTS)
    numbers = [int(match[1]) for match in map(_EXPERT_NUMBER.match, members) if match]
    settings = Settings(checkpoint, config_layer(checkpoint, layer, mtp))
    w2 = prefix + layout.w2 + suffixes[layout.w2][CODES]
    return Block(prefix, layout, suffixes, _expert_count(checkpoint, settings, w2, numbers))


def find_shared(checkpoint: Checkpoint, prefix: str) -> Block | None:
    """Likewise for the shared expert whose tensors' names begin with `prefix`, if there are any."""
    names = (name for name in checkpoint.tensor_files if name.startswith(prefix))
    members = [name.removeprefix(prefix) for name in names if not name.endswith(_IGNORED)]
    if not members:
        return None
    return Block(prefix, *_recognise(checkpoint, prefix, members, SHARED_LAYOUTS), count=1)


def config_layer(checkpoint: Checkpoint, layer: int, mtp: bool) -> int | None:
    """A layer's place in the config's lists, where those of the head follow the others."""
    if not mtp:
        return layer
    depth = Settings(checkpoint).whole("num_hidden_layers")
    return depth + layer if type(depth) is int and depth > 0 else None


def mixed_formats(checkpoint: Checkpoint, difference: str) -> MoEEpConfigError:
    """The error for a layer whose matrices are not all stored alike."""
    return checkpoint.error(
        f"the layer mixes formats: {difference}. Only the down projection may have a format of its "
        "own. Use an edition that quantises gate and up alike, and all of a layer's routed experts."
    )


def _members(checkpoint: Checkpoint, layer: int, mtp: bool) -> tuple[str, list[str]]:
    layers = routed_tensors(checkpoint, mtp)
    if not layers:
        raise checkpoint.error("it has no multi-token prediction experts. Leave out mtp=True.")
    if layer not in layers:
        exists = any(f".layers.{layer}." in f".{name}" for name in checkpoint.tensor_files)
        problem = "has no MTP experts" if mtp else "is dense" if exists else "does not exist"
        raise checkpoint.error(
            f"layer {layer} {problem}. Choose an MoE layer: {_spans(sorted(layers))}."
        )
    if len(layers[layer]) > 1:
        raise checkpoint.error(
            f"layer {layer} has several sets of experts ({', '.join(layers[layer])}). "
            "Save the one you want as a model of its own."
        )
    return next(iter(layers[layer].items()))


def _recognise(
    checkpoint: Checkpoint, prefix: str, members: list[str], layouts: tuple[Layout, ...]
) -> tuple[Layout, dict[str, dict[str, str]]]:
    kinds = {_EXPERT_NUMBER.sub("experts.{}.", member): prefix + member for member in members}
    for ending, reason in _UNSUPPORTED.items():
        if found := [tensor for kind, tensor in kinds.items() if kind.endswith(ending)]:
            raise checkpoint.error(f"{found[0]} marks {reason}. {SUPPORTED}")
    layout = next(
        (each for each in layouts if any(each.w13[0] + end in kinds for end in _SUFFIXES[CODES])),
        None,
    )
    if layout is None:
        raise checkpoint.error(f"{prefix}{members[0]} belongs to an unknown layout. {SUPPORTED}")
    suffixes: dict[str, dict[str, str]] = {}
    both = (*layout.w13, layout.w2)
    for stems in (layout.w13, (layout.w2,)):
        own = {}
        for role, endings in _SUFFIXES.items():
            # Where one matrix lacks its bias or its codes, they are missing.
            for among in (stems, both) if role in (BIAS, CODES) else (stems,):
                ends = {end: kinds[s + end] for end in endings for s in among if s + end in kinds}
                if ends and role not in own:
                    own[role] = _one_suffix(checkpoint, ends)
        suffixes |= dict.fromkeys(stems, own)
    if unknown := sorted(kinds.keys() - {s + end for s in both for end in suffixes[s].values()}):
        raise checkpoint.error(f"the meaning of {kinds[unknown[0]]} is unknown. {SUPPORTED}")
    return layout, suffixes


def _one_suffix(checkpoint: Checkpoint, examples: dict[str, str]) -> str:
    """`examples` has a tensor for each suffix under which the layer holds one kind of them."""
    (suffix, first), *others = examples.items()
    for other, name in others:
        if name.removesuffix(other) + suffix in checkpoint.tensor_files:
            raise checkpoint.error(f"the meaning of {name} is unknown. {SUPPORTED}")
        raise mixed_formats(checkpoint, f"it has both {first} and {name}")
    return suffix


def _expert_count(checkpoint: Checkpoint, settings: Settings, w2: str, numbers: list[int]) -> int:
    """`numbers` are those in the tensors' names, of which stacked tensors have none."""
    if settings.get(*EXPERT_COUNT_KEYS) is None:
        return max(numbers) + 1 if numbers else int(checkpoint.tensor(w2).get_shape()[0])
    count = settings.size(*EXPERT_COUNT_KEYS)
    if numbers and max(numbers) + 1 != count:
        raise checkpoint.error(
            f"config.json says {count} experts, but {w2.format('N')} has {max(numbers) + 1}. "
            "Correct the config, or download the model again."
        )
    return count


def _spans(numbers: list[int]) -> str:
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(f"{a} to {b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
