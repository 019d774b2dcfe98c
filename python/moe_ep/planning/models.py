"""What `--model` means, for every command: a known name, a config file, a folder or a hub id."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from moe_ep import Formula, MoEEpConfigError
from moe_ep.checkpoint.families import ANONYMOUS, find_family
from moe_ep.checkpoint.formulas import read_activation
from moe_ep.checkpoint.geometry import Geometry
from moe_ep.checkpoint.layouts import find_block
from moe_ep.checkpoint.model_config import read_model_config
from moe_ep.checkpoint.quantization import Quantization
from moe_ep.checkpoint.settings import Settings
from moe_ep.planning.footprint import Footprint, read_footprint, typical_layer
from moe_ep.planning.outline import Outline
from moe_ep.workload.formats import FORMATS, Format
from moe_ep.workload.shapes import Shape

# Each with the format that it ships in, its MoE layers, and the GB of the language model's other
# weights. These are counted from each model's config, in bf16; where the whole model ships in FP8,
# only its embeddings are.
MODELS = {
    shape.name: (shape, shipped_as, Footprint(layers, other_gb))
    for shape, shipped_as, layers, other_gb in (
        (Shape("deepseek-v3", 7168, 2048, 256, 8), "fp8_block", 58, 19.0),
        (Shape("deepseek-r1", 7168, 2048, 256, 8), "fp8_block", 58, 19.0),
        (Shape("deepseek-v4-flash", 4096, 2048, 256, 6, clamp=10), "mxfp4", 43, 8.4),
        (Shape("deepseek-v4-pro", 7168, 3072, 384, 6, clamp=10), "mxfp4", 61, 27.4),
        (Shape("qwen3-30b", 2048, 768, 128, 8), "bf16", 48, 3.1),
        (Shape("qwen3-235b", 4096, 1536, 128, 8), "bf16", 94, 16.0),
        (Shape("qwen3.5-397b", 4096, 1024, 512, 10), "bf16", 60, 19.6),
        (Shape("kimi-k2", 7168, 2048, 384, 8), "fp8_block", 60, 14.1),
        (Shape("kimi-k2.5", 7168, 2048, 384, 8), "int4", 60, 23.4),
        (Shape("kimi-k3", 3584, 3072, 896, 16, "situ"), "mxfp4", 92, 113.5),
        (Shape("gpt-oss-20b", 2880, 2880, 32, 4, "swiglu_oai"), "mxfp4", 24, 3.6),
        (Shape("gpt-oss-120b", 2880, 2880, 128, 4, "swiglu_oai"), "mxfp4", 36, 4.3),
        (Shape("mixtral-8x7b", 4096, 14336, 8, 2), "bf16", 32, 3.2),
        (Shape("glm-4.7", 5120, 1536, 160, 8), "bf16", 89, 33.7),
        (Shape("glm-5", 6144, 2048, 256, 8), "bf16", 75, 38.3),
        (Shape("nemotron-3-nano", 2688, 1856, 128, 6, "relu2"), "bf16", 23, 4.4),
        (Shape("nemotron-3-super", 1024, 2688, 512, 22, "relu2"), "fp8_tensor", 40, 9.0),
        (
            Shape("llama-4-maverick", 5120, 8192, 128, 1, apply_weight_on_input=True),
            "bf16",
            24,
            28.3,
        ),
    )
}

# modelopt's quant_algo and compressed-tensors' format, where they leave no doubt.
_STATED_FORMATS = {
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "nvfp4-pack-quantized"), "nvfp4"),
    **dict.fromkeys(("mxfp4", "w4a16_mxfp4", "mxfp4-pack-quantized"), "mxfp4"),
    **dict.fromkeys(("mxfp8", "mxfp8-quantized"), "mxfp8"),
    **dict.fromkeys(("fp8_block_scales", "fp8_pb_wo"), "fp8_block"),
    "fp8": "fp8_tensor",
    "fp8_per_channel_per_token": "fp8_channel",
}


@dataclass(frozen=True)
class Model:
    """A model's routed experts, without their values. A known name has no `outline`."""

    shape: Shape
    format: Format
    outline: Outline | None

    def footprint(self) -> Footprint:
        """Its layers and its other weights."""
        return read_footprint(self.outline) if self.outline else MODELS[self.shape.name][2]


def names_checkpoint(model: str) -> bool:
    """Whether `model` is a folder or a hub id, which have weights, and no name or config file."""
    path = Path(model).expanduser()
    if not (model and path.exists()):
        return "/" in model and path.suffix != ".json"
    if path.suffix == ".safetensors" and path.is_file():
        raise MoEEpConfigError(
            f"--model is {model}; this is a file. Give the folder that holds it."
        )
    return not path.is_file()


def open_model(model: str, format_name: str | None = None) -> Model:
    """In the model's own format, unless another is named. A path comes before a known name."""
    if not (names_checkpoint(model) or Path(model).expanduser().is_file()):
        if (known := MODELS.get("-".join(model.lower().split()))) is None:
            raise MoEEpConfigError(
                f"--model is {model!r}, which is neither a file, a folder nor a known model. Give "
                f"one, a hub id, or one of {', '.join(MODELS)}."
            )
        return Model(known[0], FORMATS[format_name or known[1]], None)
    outline = Outline(model)
    layer = typical_layer(outline) if outline.has_headers else None
    # Of the formula, only the activation and its gate bear on a layer's time.
    settings = Settings(outline, layer)
    family = find_family(settings) or ANONYMOUS
    formula = Formula(read_activation(settings, family), None, family.weight_on_input)
    config = read_model_config(outline, layer, formula)
    shape = Shape.of(model, config)
    return Model(
        shape, FORMATS[format_name] if format_name else _own_format(outline, layer), outline
    )


def _own_format(outline: Outline, layer: int | None) -> Format:
    """That of `layer`'s tensors. Without any, what the config says."""
    try:
        if layer is not None:
            stored = Geometry(outline, find_block(outline, layer), [0])
            if stored.format not in ("int4", "int8"):
                return FORMATS[stored.format]
            group = min(encoding.pack_group for encoding in stored.encodings.values())
            return replace(FORMATS[stored.format], group=(1, group))
        stated = Quantization(outline, quantized=True)
    except MoEEpConfigError as error:
        raise MoEEpConfigError(f"{error} To go by its sizes alone, give --format.") from error
    words = {str(word).lower() for word in stated.values("quant_algo", "format")} - {"none"}
    names = {_STATED_FORMATS.get(word, "") for word in words}
    if "" in names or len(names) > 1:
        raise outline.error(
            f"its config says {' and '.join(sorted(words))}, which does not tell the experts' "
            "format. Give --format, or a folder that holds the weights."
        )
    return FORMATS[names.pop() if names else _format_of_method(Settings(outline))]


def _format_of_method(settings: Settings) -> str:
    """Other methods leave the experts' format to the tensors."""
    stated = settings.whole("quantization_config")
    if stated is None:
        return "bf16"
    keys = stated if isinstance(stated, dict) else {}
    method = keys.get("quant_method")
    if method == "mxfp4" or "fp4" in (settings.whole("expert_dtype"), keys.get("expert_dtype")):
        return "mxfp4"
    if method == "fp8":
        return "fp8_block" if keys.get("weight_block_size") else "fp8_tensor"
    raise settings.error(
        f"its quant_method is {method!r}, which does not tell the experts' format. Give --format."
    )
