"""Small checkpoints for the engines, each beside a bf16 one of the same values for transformers."""

import json
import re
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from moe_ep import MoEWeightPack, dequantize, quantize
from saved_models import make_model
from test_checkpoint_int4 import awq, gptq, packed

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_FAMILIES = {
    "deepseek_v3": {
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "rope_parameters": _YARN,
        "moe_layer_freq": 1,
    },
    "mixtral": {},
    "glm4_moe": {"head_dim": 64, "routed_scaling_factor": 2.5},
    "nemotron_h": {"routed_scaling_factor": 2.5},
}
_PROJECTIONS = [
    *(f"self_attn.{x}_proj" for x in ("q", "k", "v", "o", "qkv", "q_a", "q_b", "kv_b")),
    *(f"{x}.{y}_proj" for x in ("mlp", "mlp.shared_experts") for y in ("gate", "up", "down")),
    "self_attn.kv_a_proj_with_mqa",
    "mlp.gate",
]
DENSE = [f"model.layers.{layer}.{name}" for layer in range(2) for name in _PROJECTIONS] + [
    "lm_head"
]


def _compressed(layout, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": DENSE,
    }


def _modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": DENSE, **more}


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": DENSE}
_E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
_BY_GROUP = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
_NVFP4 = _BY_GROUP | {"type": "float", "strategy": "tensor_group", "group_size": 16}
_DYNAMIC = _E4M3 | {"dynamic": True}
_SCALED, _PACKED = ("weight", "weight_scale"), ("weight_packed", "weight_scale")
# Our format, the names of a matrix's codes and scales, and the config.
QUANTIZATIONS = {
    "block FP8": (
        "fp8_block",
        ("weight", "weight_scale_inv"),
        _FP8 | {"weight_block_size": [128, 128]},
    ),
    "FP8": ("fp8_tensor", _SCALED, _FP8),
    "modelopt FP8": ("fp8_tensor", _SCALED, _modelopt("FP8")),
    "compressed block FP8": (
        "fp8_block",
        _SCALED,
        _compressed(
            "float-quantized",
            _E4M3 | {"strategy": "block", "block_structure": [128, 128]},
            _DYNAMIC | {"strategy": "group", "group_size": 128},
        ),
    ),
    "compressed channel FP8": (
        "fp8_channel",
        _SCALED,
        _compressed(
            "float-quantized", _E4M3 | {"strategy": "channel"}, _DYNAMIC | {"strategy": "token"}
        ),
    ),
    "compressed INT4": (
        "int4",
        _PACKED,
        _compressed("pack-quantized", _BY_GROUP | {"type": "int"}),
    ),
    "compressed NVFP4": (
        "nvfp4",
        (*_PACKED, "weight_global_scale"),
        _compressed("nvfp4-pack-quantized", _NVFP4),
    ),
    "modelopt NVFP4": ("nvfp4", (*_SCALED, "weight_scale_2"), _modelopt("NVFP4", group_size=16)),
}
W4A4 = _compressed("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"})
_MX = {"type": "float", "scale_dtype": "torch.uint8"}
MICROSCALED = {
    "MXFP8": ("mxfp8", ("weight", "weight_scale_inv"), _FP8 | {"quant_method": "mxfp8"}),
    "MXFP4 by expert": ("mxfp4", _PACKED, _compressed("mxfp4-pack-quantized", _BY_GROUP | _MX)),
}


def _awq(group):
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    return 4, group, True, awq, config | {"version": "gemm", "modules_to_not_convert": DENSE}


def _gptq(bits, group):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": True}
    dense = {"-:.*attn.*": {}, "-:.*shared_expert.*": {}, r"-:.*mlp\.(gate|up|down)": {}}
    return bits, group, False, gptq(1, bits), config | {"desc_act": False, "dynamic": dense}


def _pack_quantized(bits, group, symmetric=True, **more):
    def tensors(codes, zeros, scales, _):
        parts = {"weight_packed": packed(codes, np.int32, bits), "weight_scale": scales}
        if not symmetric:
            parts["weight_zero_point"] = packed(zeros.T, np.int32, bits).T.contiguous()
        return parts | {"weight_shape": torch.tensor(codes.shape)}

    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, **more}
    weights |= {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    return bits, group, not symmetric, tensors, _compressed("pack-quantized", weights)


def _w8a8():
    def tensors(codes, zeros, scales, _):
        return {"weight": (codes - zeros).to(torch.int8), "weight_scale": scales}

    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    tokens = weights | {"strategy": "token", "dynamic": True}
    return 8, -1, False, tensors, _compressed("int-quantized", weights, tokens)


def _w4afp8():
    def tensors(codes, zeros, scales, _):
        low, high = ((codes - 8) & 15).unflatten(1, (-1, 2)).unbind(2)
        return {"weight": (low | high << 4).to(torch.int8), "weight_scale_inv": scales.float()}

    return 4, 128, False, tensors, {"quant_method": "w4afp8"}


# The bits, the group, whether zero points vary, the writer of a matrix, and the config.
INTEGERS = {
    "AWQ": _awq(128),
    "AWQ by 32": _awq(32),
    "GPTQ": _gptq(4, 128),
    "GPTQ by row": _gptq(4, -1),
    "GPTQ INT8": _gptq(8, 128),
    "compressed INT4 with zero points": _pack_quantized(4, 128, symmetric=False),
    "compressed INT4 by 64": _pack_quantized(4, 64, actorder="weight"),
    "compressed INT8": _pack_quantized(8, 128),
    "compressed INT8 by row": _pack_quantized(8, -1),
    "W8A8": _w8a8(),
    "W4AFP8": _w4afp8(),
}


def _as_integers(matrix, bits, group, has_zero_points, writer):
    """The tensors of a matrix, and its values."""
    groups = torch.arange(matrix.shape[1]) // (group if group > 0 else matrix.shape[1])
    blocks = matrix.float().unflatten(1, (int(groups[-1]) + 1, -1))
    low, high = blocks.aminmax(dim=2)
    if not has_zero_points:
        high = blocks.abs().amax(2)
        low = -high
    scales = ((high - low) / (2**bits - 1)).half()
    middle = torch.full(scales.shape, 2 ** (bits - 1))
    zeros = (-low / scales).round().long() if has_zero_points else middle
    codes = ((matrix.float() / scales[:, groups]).round().long() + zeros[:, groups]).clamp(
        0, 2**bits - 1
    )
    values = (codes - zeros[:, groups]) * scales.float()[:, groups]
    return writer(codes, zeros, scales, groups), values


def _rounded(matrices, format):
    """The codes, scales and values of [E, N, C], with scales of each matrix's own."""
    rows, columns = matrices.shape[1:]
    filler = matrices.new_ones(len(matrices), 2 * columns, rows)
    pack = quantize(MoEWeightPack(filler, matrices.contiguous()), format)
    return pack.w2, pack.w2_scale, pack.w2_global_scale, dequantize(pack).w2


def _quantize(plain, folder, quantization, experts):
    """Writes the quantised checkpoint, and gives the plain one its rounded values in float32."""
    values = load_file(plain / "model.safetensors")
    tensors = dict(values)
    config = {"quant_method": "mxfp4"}
    for key in values:
        if quantization == "MXFP4" and re.search(r"experts\.\w+_proj$", key):  # gpt-oss.
            codes, scales, _, rounded = _rounded(tensors.pop(key).mT, "mxfp4")
            tensors[f"{key}_blocks"], tensors[f"{key}_scales"] = (
                codes.unflatten(2, (-1, 16)),
                scales,
            )
            values[key] = rounded.mT.contiguous()
        elif re.search(experts, key) and quantization in INTEGERS:
            *scheme, config = INTEGERS[quantization]
            parts, values[key] = _as_integers(tensors.pop(key), *scheme)
            tensors |= {key.removesuffix("weight") + name: x for name, x in parts.items()}
        elif re.search(experts, key):
            format, names, config = (QUANTIZATIONS | MICROSCALED)[quantization]
            *parts, rounded = _rounded(tensors.pop(key)[None], format)
            for name, part in zip(names, parts, strict=False):
                part = 1 / part[0] if name == "weight_global_scale" else part[0]
                tensors[key.removesuffix("weight") + name] = part
            values[key] = rounded[0]
    linears = (key for key in values if ".experts." not in key and "embed" not in key)
    dense = {*DENSE, *(key.removesuffix(".weight") for key in linears)}
    dense = sorted(name for name in dense if not re.search(experts, name))
    config = {key: dense if x is DENSE else x for key, x in config.items()}
    shutil.copytree(plain, folder)
    save_file(tensors, folder / "model.safetensors")
    save_file(values, plain / "model.safetensors")
    edit_config(folder, quantization_config=config)


def edit_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def save_checkpoints(folder, family, quantization=None, *, shared_too=False, **settings):
    """`first` and `retrained` are for the engine, and those with `.plain` for transformers.

    Each expert, each shared one and each router of the second differs from the first's.
    """
    experts = r"\.experts\.\d+\." + r"|\.shared_experts?\." * shared_too
    defaults = {
        "hidden_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
    } | _FAMILIES.get(family, {"head_dim": 64})
    model = make_model(family, settings=defaults | settings)
    for name, tensor in model.state_dict().items():
        if name.endswith("sinks"):  # SGLang has no attention with sinks for this host.
            tensor.fill_(-1e4)
        elif name.endswith("e_score_correction_bias"):  # They start as zeros.
            tensor.normal_(0, 0.05)
    for name in "first", "retrained":
        plain = folder / f"{name}.plain"
        model.save_pretrained(plain)
        if quantization:
            _quantize(plain, folder / name, quantization, experts)
        else:
            shutil.copytree(plain, folder / name)
        for key, tensor in model.state_dict().items():
            if re.search(r"\.experts\.|\.shared_expert|\.(gate|router)\.", key):
                tensor.copy_(tensor.roll(1, 0) if ".experts." in key else tensor.roll(3, -1))


def misfits(folder):
    """Versions of `retrained` that an engine must refuse, as tensors, each with the refusal.

    Each kind of tensor is in turn narrower, wider, of another dtype, misspelt and missing. The
    fault is in the last expert, so that an engine would have loaded all else by then.
    """
    tensors = load_file(folder / "retrained/model.safetensors")
    unused = ("weight_shape", "g_idx", "input_scale")
    names = sorted(key for key in tensors if ".experts." in key and not key.endswith(unused))
    for name in {re.sub(r"\d+\.", "", name): name for name in names}.values():
        x, rest = tensors[name], {key: y for key, y in tensors.items() if key != name}
        x, text = torch.atleast_1d(x), re.escape(name)
        axes = [axis for axis, size in enumerate(x.shape) if size > 1]
        for axis in axes:
            narrow = x.narrow(axis, 0, x.shape[axis] // 2).contiguous()
            shapes = (re.escape(str(list(each.shape))) for each in (narrow, x))
            yield rest | {name: narrow}, "{} has the shape {}, and .* is {}".format(text, *shapes)
        yield rest | {name: torch.cat([x] * 3, -1)}, f"{text} has the shape"
        other = torch.int16 if x.is_floating_point() else torch.bfloat16
        if x.dtype == torch.float8_e4m3fn:
            other = torch.bfloat16
        yield rest | {name: x.to(other)}, f"{text} is {str(other).removeprefix('torch.')}, and"
        for misspelt in dict.fromkeys([f"{name}x", "_".join(name.rsplit(".", 1))]):
            if ".experts." in misspelt:
                yield rest | {misspelt: x}, f"{re.escape(misspelt)} is no (name|part) "
        if not name.endswith("qzeros") or x.unique().numel() > 1:  # GPTQ's say nothing.
            yield rest, "The update lacks the .* in layer"


def respellings(tensors):
    """The same experts under the names that trainers and other models have for them."""

    def renamed(tensors, *pairs):
        for old, new in pairs:
            tensors = {re.sub(old, new, key): x for key, x in tensors.items()}
        return tensors

    gate, up, both = "gate_proj", "up_proj", "gate_up_proj"
    other = "w1", "w3", "w2"
    if any(".experts.0.w1." in key for key in tensors):
        gate, up, both, other = "w1", "w3", "w13", (gate, up, "down_proj")
    expert = r"(\.experts\.\d+\.)"
    fused = {key: x for key, x in tensors.items() if not re.search(expert + up, key)}
    for key in [key for key in fused if re.search(expert + gate, key)]:
        parts = fused.pop(key), tensors[key.replace(gate, up)]
        fused[key.replace(gate, both)] = torch.cat(parts)
    stacked = {key: x for key, x in fused.items() if not re.search(expert, key)}
    for key in (key for key in fused if ".experts.0." in key):
        parts = [fused[key.replace(".experts.0.", f".experts.{each}.")] for each in range(8)]
        name = key.replace(".experts.0.", ".experts.").replace(".weight", "")
        stacked[name] = torch.stack(parts)
    stems = zip((gate, up, "(?:down_proj|w2)"), other, strict=True)
    return {
        "PEFT's": renamed(tensors, (expert + r"(\w+)", r"\1\2.base_layer")),
        "another family's": renamed(tensors, *((expert + old, rf"\1{new}") for old, new in stems)),
        "fused": fused,
        "stacked": stacked,
        "stacked, with _scale": renamed(stacked, (r"(\.experts\.\w+_scale)_inv", r"\1")),
    }


def names_that_load(folder, send, state):
    """The `respellings` that `send` takes. Each gives the usual bits, or changes none."""
    first, retrained = (
        {key: x for key, x in load_file(path / "model.safetensors").items() if "attn" not in key}
        for path in (folder / "first", folder / "retrained")
    )
    assert send(retrained) is None
    new, taken = state(), set()
    for name, tensors in respellings(retrained).items():
        assert send(first) is None
        old, refusal = state(), send(tensors)
        assert not all(map(torch.equal, old, new))
        assert all(map(torch.equal, state(), old if refusal else new)), (name, refusal)
        assert refusal is None or "is no name under which the engine loads" in refusal, refusal
        taken |= set() if refusal else {name}
    assert send(first) is None
    return taken


def save_misfit(folder, tensors, name="misfit"):
    shutil.copytree(folder / "retrained", folder / name, dirs_exist_ok=True)
    (file := folder / name / "model.safetensors").unlink()  # The last one may still be mapped.
    save_file(tensors, file)
    return str(folder / name)


def save_narrow(folder, name="narrow"):
    """`retrained`, as a model with experts of half the width would have it."""
    tensors = load_file(folder / "retrained/model.safetensors")
    for key, x in tensors.items():
        if ".experts." in key and x.ndim > 1 and "shape" not in key:
            axis = 2 * (x.ndim > 2) + (x.ndim == 2 and "down_proj" in key)
            tensors[key] = x.narrow(axis, 0, x.shape[axis] // 2).contiguous()
    return save_misfit(folder, tensors, name)


def wrap_as_kimi(folder):
    """Kimi K2.5 is DeepSeek-V3's architecture, as the language model of one that also sees."""
    for checkpoint in folder / "first", folder / "retrained":
        file, config = checkpoint / "model.safetensors", checkpoint / "config.json"
        save_file({f"language_model.{key}": x.clone() for key, x in load_file(file).items()}, file)
        text = json.loads(config.read_text())
        quantization = text["quantization_config"]
        quantization["ignore"] = [f"language_model.{name}" for name in quantization["ignore"]]
        whole = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
        whole |= {"dtype": "bfloat16", "text_config": text, "vision_config": {}}
        config.write_text(json.dumps(whole))
