"""Every code with every scale, through dequantize and through a layer, against other libraries."""

import math

import pytest
import torch

from format_oracle import (
    E4M3,
    E5M2,
    E8M0,
    e2m1_values,
    matrix_values,
    pack_nibbles,
    scale_values,
    to_e2m1,
    to_fp8,
)
from layer_modes import CHECKPOINTS, MODES
from layer_problem import Problem
from moe_ep import MoEEpTensors, MoEWeightPack, dequantize

BYTES = torch.arange(256).to(torch.uint8)
SIZE = 64  # H and I.


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_the_oracle_agrees_with_ml_dtypes():
    ml_dtypes = pytest.importorskip("ml_dtypes")

    def values(codes, name):
        return torch.from_numpy(codes.numpy().view(getattr(ml_dtypes, name)).astype("float64"))

    def codes(values, name):
        return torch.from_numpy(values.numpy().astype(getattr(ml_dtypes, name)).view("uint8"))

    assert_same_values(e2m1_values("cpu").double(), values(BYTES[:16], "float4_e2m1fn"))
    assert_same_values(scale_values(BYTES[:255]), values(BYTES[:255], "float8_e8m0fnu"))
    bf16 = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
    assert torch.equal(
        to_e2m1(bf16[bf16.isfinite()]), codes(bf16[bf16.isfinite()], "float4_e2m1fn")
    )
    for dtype, name in [(E4M3, "float8_e4m3fn"), (E5M2, "float8_e5m2")]:
        assert_same_values(BYTES.view(dtype).double(), values(BYTES, name))
        within = bf16[bf16.abs() <= torch.finfo(dtype).max]
        assert torch.equal(to_fp8(within, dtype).view(torch.uint8), codes(within, name))


class Table:
    """Experts whose w2 holds each code beside each scale, and whose w13 is the identity."""

    def __init__(self, mode, scales=None, span=8):
        """Each expert takes `span` neighbouring scales."""
        self.format, self.dtype = mode.format, mode.choices.get("dtype", E4M3)
        self.group = mode.choices.get("group_size", 16 if self.format == "nvfp4" else 32)
        if self.format == "fp8_channel":
            self.group = SIZE
        self.zero_points = mode.zero_points
        self.scales = self._every_scale() if scales is None else scales
        if self.format in ("fp8_block", "fp8_tensor"):
            span = 1
        span = min(span, len(self.scales) // 2)
        self.code_values = {
            "mxfp4": e2m1_values("cpu"),
            "nvfp4": e2m1_values("cpu"),
            "int4": torch.arange(16.0) - 8,
            "int8": BYTES.view(torch.int8).float(),
        }.get(self.format, BYTES.view(self.dtype).float())

        self.experts = math.ceil(len(self.scales) / span)
        expert = torch.arange(self.experts)[:, None, None]
        row, column = torch.arange(SIZE)[:, None], torch.arange(SIZE)
        self.codes = ((column + 65 * (row // span)) % len(self.code_values)).repeat(
            self.experts, 1, 1
        )
        self.which = expert * span + (row + column // self.group) % span
        self.which.clamp_(max=len(self.scales) - 1)
        pairs = (self.which * 256 + self.codes).unique()
        assert len(pairs) == len(self.scales) * len(self.code_values)

    def _every_scale(self):
        if self.format in ("mxfp8", "mxfp4"):
            return BYTES[:255].view(E8M0)
        if self.format == "nvfp4":
            return BYTES[:127].view(E4M3)
        if self.format in (
            "int4",
            "int8",
        ):  # Every mantissa, with both signs and 26 exponents, and zero.
            step = torch.arange(255)
            scales = (1 + step % 128 / 128) * 2.0 ** (step // 10 - 20) * (1 - step // 2 % 2 * 2)
            return torch.cat([scales, torch.zeros(1)]).bfloat16()
        scales = torch.tensor([1.0, 2.0**-40, 3.7e-4, 1.234e6])
        return torch.cat([scales, scales / -3]) if self.format == "fp8_channel" else scales

    def values(self):
        scales = self.scales.float().double()
        return (self.code_values.double()[self.codes] + 8 - self.zeros()) * scales[self.which]

    def zeros(self):
        """Each code's zero point, as INT4 has them."""
        return self.which * 7 % 16 if self.zero_points else 8

    def zero(self, where):
        self.codes[where] = self.code_values.tolist().index(0)

    def _store(self, codes, scales, which):
        if len(self.code_values) == 16:
            codes = pack_nibbles(codes, torch.int32 if self.format == "int4" else torch.uint8)
        else:
            codes = codes.to(torch.uint8).view(torch.int8 if self.format == "int8" else self.dtype)
        which = {"fp8_tensor": which[:, 0, 0], "fp8_block": which[:, :1, :1]}.get(
            self.format, which[:, :, :: self.group]
        )
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[scales.itemsize]
        return codes, scales.view(bits)[which].view(scales.dtype)

    def pack(self, device):
        zero, one = map(self.code_values.tolist().index, (0, 1))
        identity = torch.where(torch.eye(SIZE) > 0, one, zero).repeat(self.experts, 1, 1)
        w13, w13_scale = self._store(identity, torch.ones(1).to(self.scales.dtype), 0 * self.which)
        w2, w2_scale = self._store(self.codes, self.scales, self.which)
        zeros = (
            self.zeros()[:, :, :: self.group].to(device, torch.uint8) if self.zero_points else None
        )
        tensors = (tensor.to(device) for tensor in (w13, w2, w13_scale, w2_scale))
        return MoEWeightPack(*tensors, w2_zero_point=zeros)


@pytest.mark.parametrize("mode", [name for name in CHECKPOINTS if name != "bf16"])
def test_dequantize_every_code_and_scale(device, mode):
    table = Table(MODES[mode])
    pack = table.pack(device)
    values = dequantize(pack)
    assert_same_values(values.w2.cpu(), table.values().float())
    assert_same_values(values.w13.cpu(), torch.eye(SIZE).expand(table.experts, -1, -1))
    assert_same_values(matrix_values(pack.w2[1], pack.w2_scale[1]).cpu(), table.values()[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_dequantize_every_int4_scale(device, dtype):
    scales = torch.arange(-(2**15), 2**15).short().view(dtype)
    table = Table(MODES["int4"], scales[scales.isfinite()], span=SIZE)
    assert_same_values(dequantize(table.pack(device)).w2.cpu(), table.values().float())


@pytest.mark.parametrize("mode", [name for name in MODES if name != "bf16"])
def test_a_layer_reads_every_code_and_scale(device, mode):
    """A token with one non-zero channel x passes relu2 as x^2, and picks one column of w2."""
    mode = MODES[mode]
    folded = (mode.format, mode.activation_format) == ("mxfp8", "fp8")
    table = Table(mode, span=1 if folded else 8)
    magnitudes, bf16 = table.values().abs(), torch.finfo(torch.bfloat16)
    table.zero(~((magnitudes >= bf16.tiny) & (magnitudes <= bf16.max) | (magnitudes == 0)))
    values = table.values()

    # Powers of two that keep each expert's sums far from the ends of fp32's range.
    gains = 2.0 ** -(torch.frexp(values.abs().amax((1, 2), keepdim=True)).exponent // 4).double()
    x = (gains * torch.eye(SIZE)).flatten(0, 1).bfloat16()
    ids = torch.arange(table.experts).repeat_interleave(SIZE)[:, None]
    t = MoEEpTensors(x.to(device), ids.to(device), torch.ones(len(x), 1, device=device))
    problem = Problem(device, "bf16", 1, table.experts, 1, SIZE, SIZE, capacity=len(x))
    layer = problem.layer(
        weights=table.pack(device), activation="relu2", activation_format=mode.activation_format
    )
    y = layer(t).cpu().double().view_as(values).mT / gains**2
    layer.check()

    # As near as bf16 can come, which is exact unless the scale has a mantissa of its own.
    allowed = (values.bfloat16().double() - values).abs() + 2.0**-20 * values.abs()
    wrong = ~((y - values).abs() <= allowed)
    pairs = torch.stack([table.codes[wrong], table.which[wrong]], 1).unique(dim=0)
    assert not wrong.any(), f"{len(pairs)} wrong (code, scale index) pairs: {pairs[:20].tolist()}"
