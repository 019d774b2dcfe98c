"""GPTQ, AWQ and W4AFP8 files, packed from known integers, keep every value.

AutoAWQ and AutoRound pack them too, where they are installed: see docs/development.md.
"""

import json

import numpy as np
import pytest
import torch

from moe_ep import MoEEpConfigError, dequantize, load_experts
from moe_ep.cli import main
from saved_models import write_checkpoint

EXPERTS, HIDDEN, WIDTH = 2, 512, 192
GPTQ = {"quant_method": "gptq", "bits": 4, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "zero_point": True, "version": "gemm", "do_fuse": False}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "sym": True}


def packed(numbers, dtype, bits=4):
    """Along the last axis, with earlier numbers in lower bits."""
    per_item = 8 * np.dtype(dtype).itemsize // bits
    fields = (numbers.numpy() % 2**bits).reshape(*numbers.shape[:-1], -1, per_item)
    return torch.from_numpy((fields << bits * np.arange(per_item)).sum(-1).astype(dtype))


def gptq(short_by, bits=4):
    def tensors(codes, zeros, scales, groups):
        ones = packed(torch.ones_like(zeros.T), np.int32, bits)
        return {
            "qweight": packed(codes, np.int32, bits).T.contiguous(),
            "scales": scales.T.contiguous(),
            "qzeros": (packed(zeros.T, np.int32, bits) - short_by * ones).contiguous(),
            "g_idx": groups.int(),
        }

    return tensors


def awq(codes, zeros, scales, _):
    def words(numbers):
        shuffled = numbers.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return packed(shuffled.flatten(1), np.int32).contiguous()

    return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T.contiguous()}


def w4afp8(codes, zeros, scales, _):
    return {
        "weight": packed(codes - 8, np.int8),
        "weight_scale_inv": scales.float(),
        "input_scale": torch.ones(1),
    }


def write(folder, writer, group, config, change=lambda tensors: None, zeros=(8, 9), shuffled=False):
    """Returns the values of w13 and w2. The zero points are from the range `zeros`."""
    torch.manual_seed(0)
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    tensors, values = {}, {name: [] for name in shapes}
    for expert in range(EXPERTS):
        for name, (rows, columns) in shapes.items():
            groups = torch.arange(columns) // (columns if group < 0 else group)
            codes = torch.randint(2 ** (config or GPTQ).get("bits", 4), (rows, columns))
            scales = (torch.randn(rows, groups[-1] + 1) / 100).half()  # auto-round's have signs.
            points = torch.randint(*zeros, scales.shape)
            groups = groups[torch.randperm(columns)] if shuffled else groups
            values[name].append((codes - points[:, groups]) * scales.float()[:, groups])
            stem = f"model.layers.0.mlp.experts.{expert}.{name}_proj."
            tensors |= {stem + k: t for k, t in writer(codes, points, scales, groups).items()}
    change(tensors)
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "n_routed_experts": EXPERTS}
    config = config and config | {"group_size": group}
    write_checkpoint(folder, tensors, **sizes, model_type="qwen3_moe", quantization_config=config)
    gate, up, down = map(torch.stack, values.values())
    return torch.cat([gate, up], dim=1), down


def assert_holds(folder, w13, w2, format="int4", device="cpu"):
    pack = load_experts(folder, 0, device=device)
    values = dequantize(pack)
    assert pack.format == load_experts(folder, 0, experts=[-1]).format == format
    assert torch.equal(values.w13.cpu(), w13) and torch.equal(values.w2.cpu(), w2)
    return pack


def assert_runs(folder, device):
    assert main(["run", "--device", device, "--ranks", "1", "--model", str(folder)]) == 0


@pytest.mark.parametrize("group", [32, 64, 128, 256, -1])
@pytest.mark.parametrize(
    ("writer", "config", "zeros"),
    [(gptq(1), GPTQ, (8, 9)), (awq, AWQ, (0, 16))],
    ids=["gptq", "awq"],
)
def test_groups(tmp_path, writer, config, zeros, group, device):
    values = write(tmp_path, writer, group, config, zeros=zeros)
    pack = assert_holds(tmp_path, *values, device=device)
    assert (pack.w2_zero_point is None) == (config is GPTQ)
    assert_runs(tmp_path, device)


@pytest.mark.parametrize("zeros", [(8, 9), (0, 16)], ids=["symmetric", "asymmetric"])
@pytest.mark.parametrize(
    ("config", "short_by"),
    [
        (GPTQ | {"checkpoint_format": "gptq"}, 1),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, 0),
        (GPTQ | {"format": "gptq_v2"}, 0),
        (GPTQ | {"desc_act": True, "static_groups": True}, 1),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, 1),
        (AUTO_ROUND | {"packing_format": "auto_round:gptqmodel"}, 0),
        (AUTO_ROUND | {"packing_format": "auto_round"}, 0),
    ],
)
def test_gptq_zero_conventions(tmp_path, config, short_by, zeros):
    assert_holds(tmp_path, *write(tmp_path, gptq(short_by), 64, config, zeros=zeros))


@pytest.mark.parametrize(("packing", "short_by"), [("auto_round", 1), ("auto_round:auto_gptq", 0)])
def test_symmetric_layers_are_read_in_either_convention(tmp_path, packing, short_by):
    config = AUTO_ROUND | {"sym": False, "extra_config": {"experts": {"sym": True}}}
    assert_holds(
        tmp_path, *write(tmp_path, gptq(short_by), 64, config | {"packing_format": packing})
    )


def test_gptq_int8(tmp_path, device):
    values = write(tmp_path, gptq(1, 8), 128, GPTQ | {"bits": 8}, zeros=(128, 129))
    assert_holds(tmp_path, *values, "int8", device)
    assert_runs(tmp_path, device)


def test_activation_order_is_held_in_bf16(tmp_path, device):
    values = write(tmp_path, gptq(1), 64, GPTQ | {"desc_act": True}, zeros=(0, 16), shuffled=True)
    with pytest.warns(UserWarning, match="activation order.*held in bf16"):
        assert_holds(tmp_path, *(w.bfloat16().float() for w in values), "bf16", device)
        assert_runs(tmp_path, device)


def linear_of(codes, zeros, scales, groups):
    linear = torch.nn.Linear(*codes.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.copy_((codes - zeros[:, groups]) * scales.float()[:, groups])
    return linear


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_autoawqs_own_packer(tmp_path):
    gemm = pytest.importorskip("awq.modules.linear.gemm")

    def writer(codes, zeros, scales, groups):
        linear = linear_of(codes, zeros, scales, groups)
        module = gemm.WQLinear_GEMM.from_linear(linear, 4, 64, False, scales.T.float(), zeros.T)
        return {name: tensor.contiguous() for name, tensor in module.state_dict().items()}

    assert_holds(tmp_path, *write(tmp_path, writer, 64, AWQ, zeros=(0, 16)))


@pytest.mark.parametrize(("bits", "zeros"), [(4, (1, 16)), (8, (128, 129))])
@pytest.mark.parametrize(
    ("module", "packing"),
    [("qlinear_torch", "auto_round"), ("qlinear_torch_zp", "auto_round:auto_gptq")],
)
def test_auto_rounds_own_packers(tmp_path, module, packing, bits, zeros):
    packer = pytest.importorskip(f"auto_round_extension.torch.{module}").QuantLinear

    def writer(codes, zeros, scales, groups):
        layer = packer(bits, 64, *codes.shape[::-1], False)
        layer.device = "cpu"
        layer.pack(linear_of(codes, zeros, scales, groups), scales, zeros, None, "cpu")
        return {name: tensor.contiguous() for name, tensor in layer.state_dict().items()}

    config = AUTO_ROUND | {"bits": bits, "packing_format": packing}
    assert_holds(tmp_path, *write(tmp_path, writer, 64, config, zeros=zeros), f"int{bits}")


LAST = "model.layers.0.mlp.experts.1.down_proj."


def drop_group_indices(tensors):
    for name in [name for name in tensors if name.endswith("g_idx")]:
        del tensors[name]


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        (GPTQ, lambda t: t[LAST + "g_idx"][5].add_(3), r"1\.down_proj\.g_idx names group 3"),
        (GPTQ | {"desc_act": True}, drop_group_indices, "without their g_idx"),
        (AWQ | {"version": "GEMV"}, drop_group_indices, "AWQ weights in the layout gemv"),
        (AWQ, drop_group_indices, "do not fit each other"),
        (None, drop_group_indices, "without the config's bits"),
    ],
)
def test_files_that_would_be_misread_are_refused(tmp_path, config, change, message):
    write(tmp_path, gptq(1), 64, config, change)
    with pytest.raises(MoEEpConfigError, match=message):
        load_experts(tmp_path, 0)


def test_groups_that_the_shapes_cannot_tell_from_128_are_refused(tmp_path):
    write(tmp_path, w4afp8, 136, {"quant_method": "w4afp8"})
    with pytest.raises(MoEEpConfigError, match="group_size is 136"):
        load_experts(tmp_path, 0)


def test_w4afp8(tmp_path, device):
    assert_holds(tmp_path, *write(tmp_path, w4afp8, 128, {"quant_method": "w4afp8"}), device=device)
    assert_runs(tmp_path, device)
    values = write(tmp_path, w4afp8, 128, None)
    with pytest.raises(MoEEpConfigError, match="do not fit each other"):  # It could be FP4.
        load_experts(tmp_path, 0)
    layers = {"model.layers.0.mlp.experts": {"quant_algo": "W4A8_AWQ"}}
    recipe = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(recipe))
    assert_holds(tmp_path, *values)
