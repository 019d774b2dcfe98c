"""How checkpoints name and encode routed experts. A new layout or format is a row here."""

from __future__ import annotations

import re
from dataclasses import dataclass

from moe_ep.checkpoint.files import Checkpoint


@dataclass(frozen=True)
class Layout:
    """Tensor names below an MoE block. Those without `{}` for the expert stack all experts."""

    w13: tuple[str, ...]  # Gate then up, or one tensor that holds both in that order.
    w2: str

    @property
    def stacked(self) -> bool:
        """Whether one tensor holds all experts."""
        return "{}" not in self.w2


LAYOUTS = (
    # Qwen3-MoE, DeepSeek-V3, GLM, Kimi K2, OLMoE
    Layout(
        ("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight"), "experts.{}.down_proj.weight"
    ),
    # Mixtral
    Layout(("experts.{}.w1.weight", "experts.{}.w3.weight"), "experts.{}.w2.weight"),
    # transformers 5; transposed in Llama 4 and Qwen3-VL, which the shapes reveal
    Layout(("experts.gate_up_proj",), "experts.down_proj"),
    # Granite-MoE
    Layout(("block_sparse_moe.input_linear.weight",), "block_sparse_moe.output_linear.weight"),
)


@dataclass(frozen=True)
class Encoding:
    """A weight format on disk."""

    format: str
    dtypes: dict[str, str]  # From safetensors' name to torch's name of what the pack holds.
    scale_suffix: str | None = None  # Appended to a matrix's name.
    block: int = 1  # Rows and columns that share a scale.


ENCODINGS = (
    Encoding("fp8_block", {"F8_E4M3": "float8_e4m3fn"}, "_scale_inv", 128),
    # A pack cannot hold fp16; fp32 holds it exactly.
    Encoding("bf16", {"BF16": "bfloat16", "F32": "float32", "F16": "float32"}),
)

# Tensors among the experts that do not change what the experts compute.
_IGNORED = ("e_score_correction_bias", "input_scale", "activation_scale")

# The first ending that any tensor has names the layout.
_UNSUPPORTED = (
    ("_blocks", "MXFP4 (gpt-oss)"),
    ("weight_scale_2", "NVFP4 (modelopt)"),
    ("weight_global_scale", "NVFP4 (compressed-tensors)"),
    ("weight_packed", "packed INT4 or MXFP4 (compressed-tensors)"),
    ("qweight", "GPTQ or AWQ"),
    (".scale", "DeepSeek-V4's format"),
    ("_scale", "FP8 with per-tensor, per-channel or compressed-tensors scales"),
    ("bias", "a layout with biases"),
)
_SUPPORTED = "Use a checkpoint of gated experts without biases, in bf16, fp16, fp32 or block FP8."

# "experts" must be a whole component, which leaves out shared_experts.
_ROUTED = re.compile(
    r"(?P<block>(?:.+\.)?layers\.(?P<layer>\d+)\.(?:.+\.)?)"
    r"(?P<member>(?:experts|block_sparse_moe\.(?:in|out)put_linear)\..+)"
)
_EXPERT_NUMBER = re.compile(r"^experts\.(\d+)\.")


@dataclass(frozen=True)
class Block:
    """One layer's routed experts. `count` is None where only a stacked tensor's shape has it."""

    prefix: str
    layout: Layout
    encoding: Encoding
    count: int | None


def routed_tensors(checkpoint: Checkpoint) -> dict[int, dict[str, list[str]]]:
    """Names of routed experts' tensors by layer and block, from the index alone."""
    layers: dict[int, dict[str, list[str]]] = {}
    for match in filter(None, map(_ROUTED.fullmatch, checkpoint.tensor_files)):
        # A multi-token prediction head numbers layers of its own from 0.
        if "mtp" not in match["block"].split(".") and not match["member"].endswith(_IGNORED):
            blocks = layers.setdefault(int(match["layer"]), {})
            blocks.setdefault(match["block"], []).append(match["member"])
    if not layers:
        raise checkpoint.error("no layer has routed experts in a known layout. Give an MoE model.")
    return layers


def find_block(checkpoint: Checkpoint, layer: int) -> Block:
    """Recognises a layer's experts by name, so that a refusal costs no shard's download."""
    layers = routed_tensors(checkpoint)
    if layer not in layers:
        exists = any(f".layers.{layer}." in f".{name}" for name in checkpoint.tensor_files)
        raise checkpoint.error(
            f"layer {layer} {'is dense' if exists else 'does not exist'}. "
            f"Choose an MoE layer: {_spans(sorted(layers))}."
        )
    if len(layers[layer]) > 1:
        raise checkpoint.error(
            f"layer {layer} has several sets of experts ({', '.join(layers[layer])}). "
            "Save the one you want as a model of its own."
        )
    ((prefix, members),) = layers[layer].items()
    kinds = {_EXPERT_NUMBER.sub("experts.{}.", member): prefix + member for member in members}
    for ending, name in _UNSUPPORTED:
        if found := [tensor for kind, tensor in kinds.items() if kind.endswith(ending)]:
            raise checkpoint.error(f"{found[0]} is in {name}, which is not supported. {_SUPPORTED}")
    layout = next((each for each in LAYOUTS if each.w13[0] in kinds), None)
    if layout is None:
        ungated = any("up_proj" in kind for kind in kinds) and not any("gate" in k for k in kinds)
        name = "experts without a gate (Nemotron)" if ungated else "an unknown layout"
        raise checkpoint.error(f"{prefix}{members[0]} belongs to {name}. {_SUPPORTED}")
    matrices = {*layout.w13, layout.w2}
    encoding = next(
        each
        for each in ENCODINGS
        if each.scale_suffix is None or any(m + each.scale_suffix in kinds for m in matrices)
    )
    known = matrices | {matrix + (encoding.scale_suffix or "") for matrix in matrices}
    if unknown := sorted(kinds.keys() - known):
        raise checkpoint.error(f"the meaning of {kinds[unknown[0]]} is unknown. {_SUPPORTED}")
    quantization = checkpoint.setting("quantization_config")
    size = quantization.get("weight_block_size") if isinstance(quantization, dict) else None
    if encoding.scale_suffix and size not in (None, [encoding.block] * 2):
        raise checkpoint.error(
            f"weight_block_size is {size}, not {[encoding.block] * 2}. {_SUPPORTED}"
        )
    numbers = [int(match[1]) for match in map(_EXPERT_NUMBER.match, members) if match]
    return Block(prefix, layout, encoding, max(numbers) + 1 if numbers else None)


def _spans(numbers: list[int]) -> str:
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(f"{a} to {b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
