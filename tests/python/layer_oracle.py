"""The layer and block FP8 in plain torch. Shares no code with the package."""

import math

import torch
from torch.nn.functional import pad

BLOCK = 128
E4M3_MAX = 448.0


def to_e4m3(values):
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def spread(scale, rows, columns):
    """One scale for each element of a [..., rows, columns] matrix."""
    return scale.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., :rows, :columns]


def quantize_blocks(matrices):
    """Codes and scales of [L, N, K] matrices, in blocks of 128 x 128."""
    _, rows, columns = matrices.shape
    padded = pad(matrices.float().abs(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    amax = padded.unflatten(2, (-1, BLOCK)).unflatten(1, (-1, BLOCK)).amax((2, 4))
    # On the GPU torch divides by a Python number as a product with its rounded reciprocal.
    scale = torch.where(amax > 0, amax / torch.full_like(amax, E4M3_MAX), 1.0)
    return to_e4m3(matrices.float() / spread(scale, rows, columns)), scale


def quantize_halves(w13):
    """As checkpoints store w13: gate and up are blocked separately."""
    (gate, gate_scale), (up, up_scale) = map(quantize_blocks, w13.chunk(2, 1))
    codes = torch.cat([gate.view(torch.uint8), up.view(torch.uint8)], 1).view(gate.dtype)
    return codes, torch.cat([gate_scale, up_scale], 1)


def values_of(codes, scale):
    return codes.float().double() * (1 if scale is None else spread(scale, *codes.shape[-2:]))


def expert_values(pack, expert):
    """Gate, up and down of one expert, in float64."""
    if pack.w13_scale is None:
        return *pack.w13[expert].double().chunk(2), pack.w2[expert].double()
    codes, scale = pack.w13[expert], pack.w13_scale[expert]
    if len(scale) == 2 * math.ceil(len(codes) / 2 / BLOCK):
        gate, up = map(values_of, codes.chunk(2), scale.chunk(2))
    else:
        gate, up = values_of(codes, scale).chunk(2)
    return gate, up, values_of(pack.w2[expert], pack.w2_scale[expert])


def round_to_bf16(values):
    return values.float().bfloat16().double()


def round_to_fp8(values):
    """To bf16, then to e4m3 with a scale for each token and 128 channels."""
    width = values.shape[1]
    groups = pad(round_to_bf16(values).float(), (0, -width % BLOCK)).unflatten(1, (-1, BLOCK))
    amax = groups.abs().amax(2, keepdim=True)
    inverse = torch.where(amax > 0, torch.full_like(amax, E4M3_MAX) / amax, 1.0)
    return (to_e4m3(groups * inverse).float().double() * (amax / E4M3_MAX)).flatten(1)[:, :width]


def reference(pack, x, ids, weights, *, clamp=None, round_as=None):
    """The layer in float64. With `round_as`, it rounds where that format's kernel does."""
    round_input = round_output = torch.Tensor.double
    if round_as is not None:
        round_input = {"bf16": round_to_bf16, "fp8_block": round_to_fp8}[round_as]
        round_output = round_to_bf16
    y = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert in set(ids.flatten().tolist()) & set(range(len(pack.w13))):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        w_gate, w_up, w_down = expert_values(pack, expert)
        rows = round_input(x[tokens])
        gate, up = rows @ w_gate.T, rows @ w_up.T
        if clamp is not None:
            gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
        out = round_output(round_input(gate * torch.sigmoid(gate) * up) @ w_down.T)
        y.index_add_(0, tokens, out * weights[tokens, slots, None].double())
    return round_output(y)
