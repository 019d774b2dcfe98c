"""Every checkpoint format in plain torch. Shares no code with the package."""

import math
from functools import cache

import torch
from torch.nn.functional import pad

BLOCK = 128
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
E2M1_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def divide(values, number):
    """On the GPU torch divides by a Python number as a product with its rounded reciprocal."""
    return values / torch.full_like(values, number)


def to_fp8(values, dtype=E4M3):
    most = torch.finfo(dtype).max
    return values.clamp(-most, most).to(dtype)


@cache
def e2m1_values(device):
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=device)
    return torch.cat([magnitudes, -magnitudes])


def to_e2m1(values):
    """Codes 0 to 15. A tie goes to the even code."""
    magnitudes, codes = values.abs(), values.signbit().to(torch.uint8) * 8
    for code in range(1, 8):
        middle = (E2M1_MAGNITUDES[code - 1] + E2M1_MAGNITUDES[code]) / 2
        codes += magnitudes > middle if code % 2 else magnitudes >= middle
    return codes


def pack_nibbles(codes, dtype):
    """Earlier columns take lower bits, in a byte as in a little-endian int32."""
    codes = codes.to(torch.uint8)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(dtype)


def unpack_nibbles(packed):
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).int()


def spread(scale, rows, columns):
    """One block scale for each element of a [..., rows, columns] matrix."""
    return scale.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., :rows, :columns]


def spread_groups(scale, group, columns):
    return scale.repeat_interleave(group, -1)[..., :columns]


def group_amax(values, group):
    return pad(values.abs(), (0, -values.shape[-1] % group)).unflatten(-1, (-1, group)).amax(-1)


def scale_values(scale):
    """In float64. A uint8 scale is an e8m0 byte."""
    if scale.dtype in (torch.uint8, E8M0):
        return ((scale.view(torch.uint8).long() + 1023 - 127) << 52).view(torch.float64)
    return scale.float().double()


def power_of_two_scales(amax, most):
    """e8m0 bytes of the least power of two that is at least amax / most."""
    mantissa, exponent = torch.frexp(divide(amax.double(), most))
    exponent = torch.where(amax > 0, exponent - (mantissa == 0.5).int(), -127)
    return (exponent + 127).clamp(min=0).to(torch.uint8)


def quantize_blocks(matrices, dtype=E4M3):
    """Codes and scales of [L, N, K] matrices, as every `quantize_*` below takes and gives."""
    amax = group_amax(group_amax(matrices.float(), BLOCK).mT, BLOCK).mT.contiguous()
    scale = torch.where(amax > 0, divide(amax, torch.finfo(dtype).max), 1.0)
    return to_fp8(matrices.float() / spread(scale, *matrices.shape[1:]), dtype), scale


def quantize_tensors(matrices, dtype=E4M3):
    amax = matrices.float().abs().amax((1, 2))
    scale = torch.where(amax > 0, divide(amax, torch.finfo(dtype).max), 1.0)
    return to_fp8(matrices.float() / scale[:, None, None], dtype), scale


def quantize_channels(matrices, dtype=E4M3):
    amax = matrices.float().abs().amax(2, keepdim=True)
    scale = torch.where(amax > 0, divide(amax, torch.finfo(dtype).max), 1.0)
    return to_fp8(matrices.float() / scale, dtype), scale


def _over_powers_of_two(matrices, most):
    scale = power_of_two_scales(group_amax(matrices.float(), 32), most)
    return (matrices.double() / scale_values(scale).repeat_interleave(32, -1)).float(), scale


def quantize_mxfp8(matrices, dtype=E4M3):
    values, scale = _over_powers_of_two(matrices, torch.finfo(dtype).max)
    return to_fp8(values, dtype), scale.view(E8M0)


def quantize_mxfp4(matrices):
    values, scale = _over_powers_of_two(matrices, 6)
    return pack_nibbles(to_e2m1(values), torch.uint8), scale.view(E8M0)


def _over_scales(matrices, scale, group):
    scale = spread_groups(scale.float(), group, matrices.shape[-1])
    return torch.where(scale != 0, matrices.float() / scale, 0.0)


def quantize_nvfp4(matrices):
    scale = to_fp8(divide(group_amax(matrices.float(), 16), 6))
    return pack_nibbles(to_e2m1(_over_scales(matrices, scale, 16)), torch.uint8), scale


def quantize_int4(matrices, group_size=32):
    scale = divide(group_amax(matrices.float(), group_size), 7.5).bfloat16()
    scale = torch.where(scale > 0, scale, 1.0)
    codes = _over_scales(matrices, scale, group_size).round().clamp(-8, 7) + 8
    return pack_nibbles(codes, torch.int32), scale


def quantize_int8(matrices, group_size=128):
    scale = divide(group_amax(matrices.float(), group_size), 127).bfloat16()
    scale = torch.where(scale > 0, scale, 1.0)
    return _over_scales(matrices, scale, group_size).round().clamp(-128, 127).to(torch.int8), scale


def with_zero_points(codes, scale):
    """From symmetric INT4: other codes and their zero points, of which each group's differs."""
    zeros = (torch.arange(scale.numel(), device=scale.device) * 7 % 11 + 3).view_as(scale)
    values = unpack_nibbles(codes) - 8
    moved = values + spread_groups(zeros, _group_of(values.shape[-1], scale), values.shape[-1])
    return pack_nibbles(moved.clamp(0, 15), torch.int32), zeros.to(torch.uint8)


QUANTIZERS = {
    "bf16": lambda matrices: (matrices.bfloat16(), None),
    "fp8_block": quantize_blocks,
    "fp8_tensor": quantize_tensors,
    "mxfp8": quantize_mxfp8,
    "mxfp4": quantize_mxfp4,
    "nvfp4": quantize_nvfp4,
    "int4": quantize_int4,
    "fp8_channel": quantize_channels,
    "int8": quantize_int8,
}


def as_bytes(function, *tensors):
    """torch can rearrange its narrowest dtypes only as bytes."""
    if tensors[0].itemsize > 1:
        return function(*tensors)
    return function(*(tensor.view(torch.uint8) for tensor in tensors)).view(tensors[0].dtype)


def concatenate(tensors, dim=0):
    return None if tensors[0] is None else as_bytes(lambda *parts: torch.cat(parts, dim), *tensors)


def split_halves(rows, order, dim=0):
    """The two halves of w13, in the order that they are stored."""
    if order == "interleaved":
        return rows.unflatten(dim, (-1, 2)).unbind(dim + 1)
    return rows.chunk(2, dim)


def _join_halves(halves, order):
    if order == "interleaved" and halves[0] is not None:
        return as_bytes(lambda *both: torch.stack(both, 2).flatten(1, 2), *halves)
    return concatenate(halves, 1)


def quantize_matrices(matrices, format, order=None, **choices):
    """Codes, scales and global scales as checkpoints have them.

    With an `order` the matrices are gate and up, which are quantised apart.
    """
    if order is None or (format, order) == ("fp8_block", "interleaved"):
        factor = None
        if format == "nvfp4":  # As modelopt: the largest group gets e4m3's largest scale.
            factor = divide(matrices.float().abs().amax((1, 2)), 6 * 448)
            matrices = matrices.float() / factor[:, None, None]
        return *QUANTIZERS[format](matrices, **choices), factor
    halves = (quantize_matrices(h, format, **choices) for h in split_halves(matrices, order, 1))
    codes, scales, factors = zip(*halves, strict=True)
    scale = torch.stack(scales, 1) if format == "fp8_tensor" else _join_halves(scales, order)
    factor = torch.stack(factors, 1) if format == "nvfp4" else None
    return _join_halves(codes, order), scale, factor


def code_values(codes):
    if codes.dtype == torch.int32:
        return unpack_nibbles(codes).double() - 8
    if codes.dtype in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2):
        return e2m1_values(codes.device)[unpack_nibbles(codes)].double()
    return codes.float().double() if codes.itemsize == 1 else codes.double()


def _by_row(factor, rows, order):
    """From one factor, or one for each half."""
    factor = factor.double().flatten()
    if order == "interleaved":
        return factor.repeat(rows // len(factor))[:, None]
    return factor.repeat_interleave(rows // len(factor))[:, None]


def _group_of(columns, scale):
    return next(g for g in (16, 32, 64, 128, columns) if math.ceil(columns / g) == scale.shape[-1])


def matrix_values(codes, scale=None, factor=None, order=None, zeros=None):
    """One [N, K] matrix in float64. It has an `order` if it is gate and up."""
    is_int8 = codes.dtype == torch.int8 and scale.shape[1] * 16 != codes.shape[1]
    values = codes.double() if is_int8 else code_values(codes)
    rows, columns = values.shape
    if scale is None:
        return values
    if scale.ndim < 2:
        return values * _by_row(scale, rows, order)
    if len(scale) < rows:
        apart = order in ("gate_up", "up_gate") and len(scale) == 2 * math.ceil(rows / 2 / BLOCK)
        sections = scale.chunk(2 if apart else 1)
        return values * torch.cat([spread(s, rows // len(sections), columns) for s in sections])
    group = _group_of(columns, scale)
    if zeros is not None:
        values += 8 - spread_groups(zeros.double(), group, columns)
    values *= spread_groups(scale_values(scale), group, columns)
    return values if factor is None else values * _by_row(factor, rows, order)


def expert_matrix(pack, name, expert, order=None):
    tensors = (
        getattr(pack, name + part) for part in ("", "_scale", "_global_scale", "_zero_point")
    )
    *others, zeros = (None if t is None else t[expert] for t in tensors)
    return matrix_values(*others, order, zeros)
