"""How GPTQ, AWQ and compressed-tensors pack integers into int32 words."""

from __future__ import annotations

import torch

from moe_ep.checkpoint.quantization import Quantization

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # That hold a word's eight rows.


def unpack(words: torch.Tensor, per_word: int) -> torch.Tensor:
    """uint8, along the last axis. Earlier numbers take lower bits."""
    pairs = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return pairs if per_word == 4 else torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def unpack_rows(words: torch.Tensor, per_word: int, awq: bool) -> torch.Tensor:
    """Likewise where a word holds one column of several rows."""
    numbers = unpack(words.mT.contiguous(), per_word)
    if awq:
        numbers = numbers.unflatten(-1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2)
    return numbers.mT.contiguous()


def pack_nibbles(numbers: torch.Tensor) -> torch.Tensor:
    """The inverse of `unpack`, for eight numbers to a word."""
    return (numbers[..., ::2] | numbers[..., 1::2] << 4).view(torch.int32)


def restore_gptq_zeros(words: torch.Tensor, per_word: int, config: Quantization) -> torch.Tensor:
    """The first GPTQ format stores each less one. GPTQModel subtracts from whole words, so that a
    zero point of 0 borrows from the next."""
    exact = (
        config.says("checkpoint_format", "gptq_v2")
        if config.values("checkpoint_format")
        else config.says("format", "gptq_v2")
        or config.says("packing_format", "auto_round", "auto_round:gptqmodel")
    )
    return words if exact else words + (0x01010101 if per_word == 4 else 0x11111111)
