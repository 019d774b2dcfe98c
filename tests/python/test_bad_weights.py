"""A pack that fits no format is refused, naming the tensor and what was expected."""

from dataclasses import replace

import pytest
import torch

from format_oracle import E5M2
from layer_problem import Problem, same_bits
from moe_ep import MoEEpConfigError, MoEWeightPack, dequantize

NAN = float("nan")


def changed(**changes):
    return lambda pack: replace(pack, **{n: f(getattr(pack, n)) for n, f in changes.items()})


def given(name, *shape, dtype=torch.float32):
    return lambda p: replace(p, **{name: torch.ones(shape, dtype=dtype, device=p.w13.device)})


def holding(name, value, dtype=None):
    """Puts a value, or with `dtype` its bits, last in a tensor."""

    def spoil(tensor):
        tensor = tensor.clone()
        tensor.view(dtype or tensor.dtype).view(-1)[-1] = value
        return tensor

    return changed(**{name: spoil})


def as_float32(scale):
    return 2.0 ** (scale.view(torch.uint8) - 127.0)


# L is 2, H is 256 and I is 128.
BAD_PACKS = [
    ("fp8_block", changed(w2=lambda w: w.mT), r"w(2|13) has shape"),
    ("fp8_block", changed(w13=lambda w: w[0]), r"w13 has shape \[256, 256\]"),
    ("fp8_block", changed(w2=lambda w: w.view(E5M2)), "w2 is float8_e5m2"),
    ("fp8_block", changed(w2=lambda w: w.view(torch.float8_e4m3fnuz)), "w2 has a dtype.*e4m3fn"),
    ("fp8_block", changed(w2=lambda w: None), "w2 is a NoneType"),
    ("fp8_block", changed(w2_scale=lambda s: s[:, :1]), r"w2_scale has shape \[2, 1, 1\]"),
    ("fp8_block", changed(w2_scale=lambda s: s.double()), "w2_scale in float64"),
    ("fp8_block", holding("w13_scale", float("inf")), r"w13_scale\[1, 1, 1\] is inf"),
    ("fp8_block", changed(format=lambda _: "bf16"), "float8_e4m3fn.*bf16"),
    ("fp8_block", changed(format=lambda _: "int4"), "float8_e4m3fn.*int4 is int32"),
    ("fp8_block", changed(format=lambda _: "fp6"), "fp6.*bf16.*mxfp4.*int4"),
    ("fp8_block", lambda p: MoEWeightPack(p.w13, p.w2), "no w13_scale"),
    ("fp8_block", given("w2_scale", 2), "ambiguous.*fp8_block or fp8_tensor"),
    ("fp8_block", given("w13_global_scale", 2), "w13_global_scale is given.*nvfp4"),
    ("fp8_tensor", given("w2_scale", 2, 2), r"w2_scale has shape \[2, 2\].*need \[2\]"),
    ("fp8_tensor", given("w13_scale"), r"w13_scale has shape \[\].*\[2\] or \[2, 2\]"),
    ("fp8_tensor", holding("w13_scale", NAN), r"w13_scale\[1, 1\] is nan"),
    ("mxfp8", holding("w2_scale", 255, torch.uint8), r"w2_scale\[1, 255, 3\] is nan"),
    ("mxfp8", changed(w2_scale=lambda s: s[..., :2]), r"w2_scale has shape.*\[2, 256, 4\]"),
    ("mxfp4", holding("w13_scale", 255, torch.uint8), r"w13_scale\[1, 255, 7\] is nan"),
    ("mxfp4", changed(w2_scale=lambda s: as_float32(s) * 1.5), r"w2_scale\[0, 0, 0\].*powers of"),
    ("mxfp4", changed(w13_scale=lambda s: s.flatten(1)), r"w13_scale has shape \[2, 2048\]"),
    ("mxfp4", changed(w13=lambda w: w.unflatten(2, (8, 16))), r"w13 has shape.*\[2, 256, 128\]"),
    ("mxfp4", changed(format=lambda _: "nvfp4"), "nvfp4 is uint8.*float8_e4m3fn scales"),
    ("mxfp4", given("w2_global_scale", 2), "w2_global_scale is given.*mxfp4"),
    ("nvfp4", holding("w2_scale", 0x7F, torch.uint8), r"w2_scale\[1, 255, 7\] is nan"),
    ("nvfp4", holding("w2_scale", 0xB8, torch.uint8), "w2_scale.* is -1.*not negative"),
    ("nvfp4", holding("w2_global_scale", NAN), r"w2_global_scale\[1\] is nan"),
    ("nvfp4", given("w13_global_scale", 2, 3), r"w13_global_scale has shape \[2, 3\].*\[2, 2\]"),
    ("nvfp4", given("w2_global_scale", 2, dtype=torch.float64), "w2_global_scale.*float32"),
    ("nvfp4", changed(w2_global_scale=lambda _: 0.5), "w2_global_scale is a float"),
    (  # Bytes that are NVFP4's scales, but would be read as MXFP4's.
        "nvfp4",
        lambda p: MoEWeightPack(
            p.w13, p.w2, *(s.view(torch.uint8) for s in (p.w13_scale, p.w2_scale))
        ),
        r"w13_scale has shape \[2, 256, 16\], but mxfp4",
    ),
    (
        "int4",
        changed(w13_scale=lambda s: s[..., ::3]),
        r"w13_scale.*\[2, 256, 8\] or \[2, 256, 4\] or \[2, 256, 2\]",
    ),
    ("uint4", holding("w2_zero_point", 16), r"w2_zero_point\[1, 255, 3\] is 16.*0 to 15"),
    ("uint4", changed(w2_zero_point=lambda z: z[..., :1]), r"w2_zero_point has shape.*256, 4\]"),
    ("int8", given("w2_zero_point", 2, 256, 1), "w2_zero_point is given.*only int4"),
    ("int4", holding("w2_scale", float("-inf")), r"w2_scale\[1, 255, 3\] is -inf"),
    ("bf16", given("w13_bias", 2, 128), r"w13_bias has shape \[2, 128\].*\[2, 256\]"),
    ("bf16", given("w2_bias", 256), r"w2_bias has shape \[256\].*\[2, 256\]"),
    (
        "bf16",
        given("w2_bias", 2, 256, dtype=torch.float16),
        "w2_bias.*float16.*bfloat16 or float32",
    ),
]


@pytest.mark.parametrize(("mode", "spoil", "message"), BAD_PACKS)
def test_bad_pack(device, mode, spoil, message):
    problem = Problem(device, mode, experts=2)
    t, bad = problem.batch(4), spoil(problem.pack)
    before = problem.layer()(t)
    with pytest.raises(MoEEpConfigError, match=message):
        problem.layer(weights=bad)
    with pytest.raises(MoEEpConfigError, match=message):
        dequantize(bad)
    assert same_bits(problem.layer()(t), before)


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("bf16", {"activation_format": "fp8"}, "activation_format is fp8.*bf16"),
        ("fp8_block_e5m2", {"activation_format": "bf16"}, "activation_format is bf16.*e5m2"),
        ("uint4_64", {"activation_format": "fp8"}, "w13_zero_point is given.*must be symmetric"),
        ("int8", {"activation_format": "fp8"}, "activation_format is fp8.*int8"),
        ("nvfp4", {"activation_format": "fp8"}, "activation_format is fp8.*nvfp4"),
        ("int4", {"activation_format": "fp8"}, 'groups of 32.*128.*activation_format="bf16"'),
        ("mxfp4", {"activation": "relu2"}, r"w13 has shape.*\[L, I, H/2\].*no gate"),
    ],
)
def test_options_that_do_not_fit_the_weights(mode, options, message):
    with pytest.raises(MoEEpConfigError, match=message):
        Problem("cpu", mode, experts=2).layer(**options)


def test_a_gated_activation_needs_a_gate():
    problem = Problem("cpu", options={"activation": "relu2"})
    with pytest.raises(MoEEpConfigError, match=r"w13 has shape.*\[L, 2I, H\].*activation geglu"):
        problem.layer(activation="geglu")


@pytest.mark.gpu
@pytest.mark.parametrize("field", ["w2_scale", "w13_bias", "w2_global_scale"])
def test_a_tensor_left_on_the_cpu(field):
    problem = Problem("cuda", "nvfp4", experts=2, biases=True)
    with pytest.raises(MoEEpConfigError, match=f"{field} is on cpu"):
        problem.layer(weights=changed(**{field: torch.Tensor.cpu})(problem.pack))
