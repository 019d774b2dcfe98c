"""quantize and dequantize against torch's own casts."""

from dataclasses import replace

import pytest
import torch

from format_oracle import (
    E2M1_MAGNITUDES,
    QUANTIZERS,
    expert_matrix,
    quantize_matrices,
    quantize_nvfp4,
)
from layer_modes import CHECKPOINTS, MODES
from layer_problem import Problem, map_tensors, tensors_of
from moe_ep import (
    MoEEpConfigError,
    MoEWeightPack,
    PrequantizedMoEWeights,
    UnquantizedMoEWeights,
    dequantize,
    quantize,
)

ORDERS = ["gate_up", "up_gate", "interleaved"]


def same_bytes(a, b):
    return a.shape == b.shape and torch.equal(*(t.flatten().view(torch.uint8) for t in (a, b)))


def values_of(pack, name, order="gate_up"):
    order = order if name == "w13" else None
    return torch.stack([expert_matrix(pack, name, e, order) for e in range(len(pack.w13))])


def worst_error(pack, source):
    """The relative L2 change of the worst matrix."""
    pairs = [(values_of(pack, name), values_of(source, name)) for name in ("w13", "w2")]
    return max(((a - b).norm(dim=(1, 2)) / b.norm(dim=(1, 2))).max().item() for a, b in pairs)


def awkward_source(device, hidden=288, intermediate=160, **keywords):
    """Weights with blocks of zeros, a matrix of zeros, wide ranges and exact ties."""
    source = Problem(device, experts=4, hidden=hidden, intermediate=intermediate, **keywords).source
    source.w2[0, :128, :128] = source.w13[0, 5, 16:] = source.w2[1] = 0
    source.w13[2] *= 2.0 ** (torch.arange(hidden, device=device) // 16 % 8 * -4)
    source.w2[2] *= 2.0**20
    source.w2[3, :, :32] = torch.arange(-24, 8, device=device) / 4
    return source


@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (288, 160), (32, 32)])
@pytest.mark.parametrize("name", CHECKPOINTS[1:])
def test_quantize_follows_the_rule_of_each_format(device, name, hidden, intermediate):
    mode, source = MODES[name], awkward_source(device, hidden, intermediate)
    pack = quantize(source, mode.format, global_scale=False, **mode.choices)
    assert isinstance(pack, PrequantizedMoEWeights)
    assert (pack.format, pack.w13_global_scale) == (mode.format, None)
    expected = {
        n: QUANTIZERS[mode.format](getattr(source, n), **mode.choices) for n in ("w13", "w2")
    }
    if mode.format == "fp8_block":
        expected["w13"] = quantize_matrices(source.w13, "fp8_block", "gate_up", **mode.choices)[:2]
    for matrix, (codes, scale) in expected.items():
        assert getattr(pack, matrix).dtype == codes.dtype
        assert same_bytes(getattr(pack, f"{matrix}_scale"), scale), matrix
        assert same_bytes(getattr(pack, matrix), codes), matrix


def test_nvfp4_global_scales_are_powers_of_two_that_fill_the_range_of_e4m3(device):
    source = awkward_source(device)
    pack = quantize(source, "nvfp4")
    for name in ("w13", "w2"):
        factor, values = getattr(pack, f"{name}_global_scale"), getattr(source, name).float()
        assert (torch.frexp(factor).mantissa == 0.5).all()
        codes, scale = quantize_nvfp4(values / factor[:, None, None])
        assert same_bytes(getattr(pack, name), codes)
        assert same_bytes(getattr(pack, f"{name}_scale"), scale)
        largest = values.abs().amax((1, 2)) / factor / 6
        assert ((largest > 224) & (largest <= 448) | (largest == 0)).all()


def test_e2m1_ties_go_to_the_even_code(device):
    row = torch.zeros(32, device=device)
    row[:8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    row[8:16] = -row[:8]
    source = MoEWeightPack(row.expand(1, 64, 32), row.expand(1, 32, 32))
    expected = [E2M1_MAGNITUDES[code] for code in (0, 2, 2, 4, 4, 6, 6, 7)]
    for format in ("mxfp4", "nvfp4"):
        values = dequantize(quantize(source, format)).w2[0, 9].tolist()
        assert values[:16] == expected + [-value for value in expected]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_dequantize(device, name, order):
    options = {"w13_order": order}
    pack = Problem(device, name, 1, 2, 1, 288, 160, options=options, biases=True).pack
    values = dequantize(pack, w13_order=order)
    assert isinstance(values, UnquantizedMoEWeights)
    assert set(tensors_of(values)) == {"w13", "w2", "w13_bias", "w2_bias"}
    for matrix in ("w13", "w2"):
        assert same_bytes(getattr(values, matrix), values_of(pack, matrix, order).float())
        assert same_bytes(getattr(values, f"{matrix}_bias"), getattr(pack, f"{matrix}_bias"))


@pytest.mark.parametrize(
    "options", [{"w13_order": "interleaved"}, {"activation": "relu2"}], ids=str
)
def test_blocks_span_w13_unless_it_has_two_halves(device, options):
    problem = Problem(device, "fp8_block", experts=2, intermediate=320, options=options)
    pack = quantize(problem.source, "fp8_block", w13_order=options.get("w13_order", "gate_up"))
    assert same_bytes(pack.w13, problem.pack.w13)
    assert same_bytes(pack.w13_scale, problem.pack.w13_scale)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_gpu_and_cpu_give_the_same_bits(name):
    mode, source = MODES[name], awkward_source("cpu", 2880, 160, biases=True)
    noise = torch.randn(source.w2.shape, generator=torch.Generator().manual_seed(0))
    source = replace(source, w2=source.w2 * (1 + noise / 64))  # In float32, and not ties alone.
    on_cpu, on_gpu = (
        quantize(pack, mode.format, **mode.choices)
        for pack in (source, map_tensors(torch.Tensor.cuda, source))
    )
    assert on_gpu.quantization_error == pytest.approx(on_cpu.quantization_error)
    for expected, actual in [(on_cpu, on_gpu), (dequantize(on_cpu), dequantize(on_gpu))]:
        assert tensors_of(actual).keys() == tensors_of(expected).keys()
        for field, tensor in tensors_of(actual).items():
            assert tensor.is_cuda
            assert same_bytes(tensor.cpu(), getattr(expected, field)), field


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_layer_converts_as_quantize_does_and_reports_the_error(device, mode, dtype):
    problem = Problem(device, mode, experts=2, hidden=160, intermediate=192, biases=True)
    format, choices = problem.mode.format, problem.mode.choices
    source = map_tensors(lambda tensor: tensor.to(dtype), problem.source)
    pack, t = quantize(source, format, **choices), problem.batch(16)
    assert pack.quantization_error == pytest.approx(worst_error(pack, source), rel=1e-5)
    assert replace(pack, w2_bias=None).quantization_error is None
    if not choices or mode == "int4_128+fp8":  # The choices that a layer makes.
        layer = problem.layer(weights=source, weight_format=format)
        assert layer.describe()["weight_format"] == format
        assert layer.describe()["conversion_error"] == pytest.approx(pack.quantization_error)
        assert torch.equal(layer(t), problem.layer(weights=pack)(t))


def test_one_quantised_format_to_another(device):
    problem = Problem(device, "nvfp4", experts=2)
    pack, t = quantize(problem.pack, "fp8_block"), problem.batch(16)
    assert same_bytes(pack.w13, quantize(dequantize(problem.pack), "fp8_block").w13)
    layer = problem.layer(weight_format="fp8_block")
    error = layer.describe()["conversion_error"]
    assert error == pytest.approx(worst_error(pack, problem.pack), rel=1e-5)
    assert "nvfp4 weights are converted to fp8_block" in layer.describe()["notes"][0]
    assert torch.equal(layer(t), problem.layer(weights=pack)(t))


def test_bf16_rounds_to_nearest(device):
    problem = Problem(device, experts=2)
    source = MoEWeightPack(problem.uniform(2, 64, 96), problem.uniform(2, 96, 32))
    pack = quantize(source, "bf16")
    assert same_bytes(pack.w13, source.w13.bfloat16())
    assert same_bytes(dequantize(pack).w2, source.w2.bfloat16().float())


@pytest.mark.parametrize(
    ("format", "choices", "message"),
    [
        ("fp4", {}, "fp4.*bf16.*fp8_block.*fp8_tensor.*mxfp8.*mxfp4.*nvfp4.*int4"),
        (None, {}, "format is None"),
        ("int4", {"group_size": 16}, "group_size is 16.*32 or 64 or 128"),
        ("int4", {"group_size": "32"}, "group_size is '32'"),
        ("mxfp4", {"dtype": torch.float8_e5m2}, "dtype is float8_e5m2.*mxfp4"),
        ("mxfp8", {"dtype": torch.float16}, "dtype is torch.float16.*float8_e5m2"),
        ("mxfp4", {"global_scale": True}, "global_scale is true.*mxfp4"),
        ("nvfp4", {"global_scale": 0.5}, "global_scale is 0.5"),
        ("mxfp4", {"w13_order": "gate"}, "w13_order.*interleaved"),
    ],
)
def test_bad_choices(format, choices, message):
    with pytest.raises(MoEEpConfigError, match=message):
        quantize(Problem("cpu", experts=2).source, format, **choices)


@pytest.mark.parametrize("value", ["nan", "inf"])
@pytest.mark.parametrize("format", list(QUANTIZERS)[1:])
def test_weights_must_be_finite(device, format, value):
    problem = Problem(device, experts=2)
    problem.source.w2[1, 3, 5] = float(value)
    message = f"w2 holds {value} in row 3 of expert 1"
    with pytest.raises(MoEEpConfigError, match=message):
        quantize(problem.source, format)
    with pytest.raises(MoEEpConfigError, match=message):
        problem.layer(weights=problem.source, weight_format=format)


def test_only_packs_are_converted():
    with pytest.raises(TypeError, match="pack is a Tensor; pass a MoEWeightPack"):
        dequantize(torch.zeros(1, 32, 32))
