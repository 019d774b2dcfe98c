"""load_experts on quantised files that the formats' own libraries write, and decode."""

import warnings

import pytest
import torch
from safetensors.torch import load_file

from moe_ep import (
    MegaConfig,
    MoEEpConfigError,
    MoEEpLayer,
    dequantize,
    load_experts,
    load_model_config,
    run_ranks,
)
from moe_ep.cli import main
from saved_models import EXPERTS, HIDDEN, MOE_LAYER, WIDTH, save_model, write_checkpoint


def assert_holds(folder, layer, weight_format, gate, up, down, rtol=1e-6, device="cpu"):
    """Rank 1 of 2 gets these values, of which `gate`, `up` and `down` have every expert's."""
    pack = load_experts(folder, layer, rank=1, world_size=2, device=device)
    assert pack.format == weight_format
    values = dequantize(pack)
    for actual, expected in ((values.w13, torch.cat([gate, up], dim=1)), (values.w2, down)):
        torch.testing.assert_close(actual.cpu(), expected.float().chunk(2)[1], rtol=rtol, atol=0)
    assert_takes_an_empty_slot(folder, layer)
    assert main(["run", "--device", device, "--model", str(folder), "--tokens", "4"]) == 0


def assert_takes_an_empty_slot(folder, layer):
    config = load_model_config(folder)

    def rank(bootstrap):
        share = load_experts(folder, layer, bootstrap.rank, 2)
        backend = MegaConfig(config.megakernel(spare_slots=1))
        moe = MoEEpLayer(bootstrap, config.fleet_params(4), share, backend=backend)
        pack = load_experts(folder, layer, experts=moe.placement[bootstrap.rank])
        moe.update_weights(pack)
        moe.destroy()
        assert pack.expert_ids == (*share.expert_ids, -1)
        assert not dequantize(pack).w13[-1].any()

    run_ranks(rank, 2, "cpu")


def compress(preset, folder, down=None, **changes):
    """Calibrates by minimum and maximum. Returns the values that compressed-tensors means.

    `down` is another preset for the down projection, or "bf16" to leave it as it is.
    """
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    torch.manual_seed(0)
    sizes = {"gate_proj": (256, 128), "up_proj": (256, 128), "down_proj": (128, 256)}
    experts = torch.nn.ModuleList(
        torch.nn.ModuleDict(
            {name: torch.nn.Linear(*size, bias=False) for name, size in sizes.items()}
        )
        for _ in range(4)
    )
    groups = {"all": q.preset_name_to_scheme(preset, ["re:.*(gate|up)_proj" if down else "Linear"])}
    groups["all"].weights = groups["all"].weights.model_copy(update=changes)
    if down not in (None, "bf16"):
        groups["down"] = q.preset_name_to_scheme(down, ["re:.*down_proj"])
    q.apply_quantization_config(experts, q.QuantizationConfig(config_groups=groups))
    values = {name: [] for name in sizes}
    for name, linear in (item for expert in experts for item in expert.items()):
        weight = linear.weight.data.normal_(0, 0.1).mul_(torch.rand(len(linear.weight), 1) + 0.5)
        if not hasattr(linear, "quantization_scheme"):
            values[name].append(weight)
            continue
        args = linear.quantization_scheme.weights
        rows, columns = (*linear.weight_scale.shape, 1)[:2]
        groups = weight.view(rows, len(weight) // rows, columns, -1)
        factor = None
        if hasattr(linear, "weight_global_scale"):
            factor = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        scale, zeros = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), args, factor)
        linear.weight_scale.data.copy_(scale.view_as(linear.weight_scale))
        zeros = (
            None if args.symmetric else linear.weight_zero_point.data.copy_(zeros.view(rows, -1))
        )
        values[name].append(
            q.fake_quantize(weight, linear.weight_scale.data, zeros, args, global_scale=factor)
        )
    compressor = ModelCompressor.from_pretrained_model(experts)
    compressor.compress_model(experts)
    tensors = experts.state_dict(prefix="model.layers.0.mlp.experts.")
    write_checkpoint(
        folder, tensors, hidden_size=256, moe_intermediate_size=128, n_routed_experts=4
    )
    compressor.update_config(folder)
    return [torch.stack(matrices) for matrices in values.values()]


@pytest.mark.parametrize(
    ("preset", "changes", "weight_format"),
    [
        ("W4A16", {}, "int4"),
        ("W4A16", {"group_size": 32}, "int4"),
        ("W4A16", {"group_size": 64}, "int4"),
        ("W4A16", {"group_size": None, "strategy": "channel"}, "int4"),
        ("MXFP4A16", {}, "mxfp4"),
        ("NVFP4", {}, "nvfp4"),
        ("MXFP8", {}, "mxfp8"),
        ("FP8", {}, "fp8_tensor"),
        ("FP8_BLOCK", {}, "fp8_block"),
        ("FP8_DYNAMIC", {}, "fp8_channel"),
        ("W4A16_ASYM", {}, "int4"),
        ("W4A16_ASYM", {"group_size": 32}, "int4"),
        ("W4A16_ASYM", {"group_size": None, "strategy": "channel"}, "int4"),
        ("W8A16", {"group_size": 128, "strategy": "group"}, "int8"),
        ("W8A16", {"group_size": None, "strategy": "channel"}, "int8"),
        ("W8A8", {}, "int8"),
    ],
)
def test_compressed_tensors(tmp_path, preset, changes, weight_format, device):
    assert_holds(tmp_path, 0, weight_format, *compress(preset, tmp_path, **changes), device=device)


@pytest.mark.parametrize(
    ("preset", "changes", "weight_format", "reason"),
    [
        ("W4A16_ASYM", {"down": "W8A16"}, "int8", "gate and up are int4, and down is int8"),
        ("W4A16_ASYM", {"down": "bf16"}, "bf16", "down is bf16"),
        ("NVFP4", {"down": "FP8_DYNAMIC"}, "bf16", "are nvfp4, and down is fp8_channel"),
        ("FP8_BLOCK", {"down": "MXFP4A16"}, "bf16", "are fp8_block, and down is mxfp4"),
        ("W8A16", {"group_size": 32, "strategy": "group"}, "bf16", "groups of under 64"),
        ("W8A16", {"symmetric": False}, "bf16", "INT8 has zero points"),
    ],
)
def test_what_no_kernel_reads_is_widened_with_a_warning(
    tmp_path, preset, changes, weight_format, reason, device
):
    values = compress(preset, tmp_path, **changes)
    with pytest.warns(UserWarning, match=f"{reason}.*held in {weight_format}"):
        rtol = 2**-8 if weight_format == "bf16" else 1e-6
        assert_holds(tmp_path, 0, weight_format, *values, rtol=rtol, device=device)


def test_int4_matrices_keep_groups_of_their_own(tmp_path):
    assert_holds(tmp_path, 0, "int4", *compress("W4A16_ASYM", tmp_path, "W4A16", group_size=32))


def test_groups_of_16_are_refused(tmp_path):
    compress("W4A16", tmp_path, group_size=16)
    with pytest.raises(MoEEpConfigError, match=r"should be \[256, 1\] or \[256, 4\] or \[256, 2\]"):
        load_experts(tmp_path, 0)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
@pytest.mark.parametrize(
    ("recipe", "weight_format"),
    [
        ("NVFP4_DEFAULT", "nvfp4"),
        ("FP8_DEFAULT", "fp8_tensor"),
        ("FP8_PER_CHANNEL_PER_TOKEN", "fp8_channel"),
    ],
)
def test_modelopt(tmp_path, family, recipe, weight_format):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        mtq = pytest.importorskip("modelopt.torch.quantization")
        from modelopt.torch.export import export_hf_checkpoint

        model = save_model(family, tmp_path / "source")
        model.config.architectures = [type(model).__name__]
        tokens = torch.arange(64)[None]
        mtq.quantize(model, getattr(mtq, f"{recipe}_CFG"), lambda model: model(tokens))
        export_hf_checkpoint(model, torch.bfloat16, export_dir=tmp_path)
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    tensors = load_file(tmp_path / "model.safetensors")

    def decode(codes, scale, factor):
        if factor is None:
            return codes.float() * scale.view(-1, *[1] * (codes.ndim - 1))
        size = torch.Size([*codes.shape[:-1], 2 * codes.shape[-1]])
        matrix = NVFP4QTensor(size, torch.float32, codes.contiguous())
        return matrix.dequantize(
            scale=scale.contiguous(), double_scale=factor, block_sizes={-1: 16}
        )

    def stacked(name):
        name = f"model.layers.{MOE_LAYER}.feed_forward.experts.{name}_proj"
        scale, factor = tensors[f"{name}_weight_scale"], tensors.get(f"{name}_weight_scale_2")
        return decode(tensors[name].mT, scale if factor is None else scale.mT, factor)

    def apart(name):
        names = [
            f"model.layers.{MOE_LAYER}.mlp.experts.{e}.{name}_proj.weight" for e in range(EXPERTS)
        ]
        return torch.stack(
            [decode(*(tensors.get(n + s) for s in ("", "_scale", "_scale_2"))) for n in names]
        )

    if family == "llama4_text":
        weight_format = weight_format.replace("channel", "tensor")  # Its channels are experts.
        values = (*stacked("gate_up").chunk(2, dim=1), stacked("down"))
    else:
        values = map(apart, ("gate", "up", "down"))
    assert_holds(tmp_path, MOE_LAYER, weight_format, *values)


@pytest.mark.parametrize("weight_format", ["mxfp4", "fp8_block"])
def test_deepseek_v4(tmp_path, weight_format, device):
    """Stored under the names that it ships with, and decoded by transformers."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    torch.manual_seed(0)
    tensors, values = {}, []
    for matrix, (rows, columns) in {"w1": (128, 256), "w3": (128, 256), "w2": (256, 128)}.items():
        if weight_format == "mxfp4":
            codes = torch.randint(-128, 128, (EXPERTS, rows, columns // 2), dtype=torch.int8)
            size = (EXPERTS, rows, columns // 32)
        else:
            codes = torch.randn(EXPERTS, rows, columns).to(torch.float8_e4m3fn)
            size = (EXPERTS, rows // 128, columns // 128)
        scales = torch.randint(121, 125, size, dtype=torch.uint8).view(torch.float8_e8m0fnu)
        for expert in range(EXPERTS):
            name = f"layers.0.ffn.experts.{expert}.{matrix}"
            tensors |= {
                f"{name}.weight": codes[expert].clone(),
                f"{name}.scale": scales[expert].clone(),
            }
        values.append(torch.stack([*map(Fp8Dequantize(None)._dequantize_one, codes, scales)]))
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "swiglu_limit": 10.0}
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    write_checkpoint(tmp_path, tensors, **sizes, quantization_config=quantization)
    assert_holds(tmp_path, 0, weight_format, *values, rtol=0, device=device)


@pytest.mark.parametrize(
    ("suffix", "value", "message"),
    [
        ("weight_scale", torch.full((WIDTH, HIDDEN // 16), torch.nan), "holds nan"),
        ("weight_global_scale", torch.zeros(1), "holds 0.0"),
        ("weight_global_scale", torch.ones(2), r"is \[2\]"),
    ],
)
def test_a_bad_nvfp4_scale_is_named(tmp_path, suffix, value, message):
    tensors = {}
    for expert in range(EXPERTS):
        for matrix, (n, k) in {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}.items():
            name = f"backbone.layers.0.mixer.experts.{expert}.{matrix}_proj."
            tensors[name + "weight_packed"] = torch.ones(n, k // 2, dtype=torch.uint8)
            tensors[name + "weight_scale"] = torch.ones(n, k // 16).to(torch.float8_e4m3fn)
            tensors[name + "weight_global_scale"] = torch.tensor([4.0])
    pack = load_experts(write_checkpoint(tmp_path / "good", tensors), 0)
    assert pack.w13_global_scale.tolist() == [0.25] * EXPERTS
    name = f"backbone.layers.0.mixer.experts.3.up_proj.{suffix}"
    tensors[name] = value.to(tensors[name].dtype)
    with pytest.raises(MoEEpConfigError, match=f"{name} {message}"):
        load_experts(write_checkpoint(tmp_path / "bad", tensors), 0)


@pytest.mark.parametrize("codes", ["weight", "weight_packed"])
def test_nvfp4_without_its_global_scales_is_refused(tmp_path, codes):
    tensors = {}
    for expert in range(EXPERTS):
        for matrix, (n, k) in {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}.items():
            name = f"layers.0.experts.{expert}.{matrix}_proj."
            tensors[name + codes] = torch.ones(n, k // 2, dtype=torch.uint8)
            tensors[name + "weight_scale"] = torch.ones(n, k // 16).to(torch.float8_e4m3fn)
    with pytest.raises(MoEEpConfigError, match="NVFP4, but has no weight_scale_2"):
        load_experts(write_checkpoint(tmp_path, tensors), 0)
