"""Every pairing of a weight format with an activation format that a layer runs."""

from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Mode:
    format: str
    activation_format: str
    encoding: str  # The end of the kernel's name.
    choices: dict = field(default_factory=dict)  # Keywords of `quantize`.
    zero_points: bool = False


_E5M2, _BY_128 = {"dtype": torch.float8_e5m2}, {"group_size": 128}

# What follows a "+" is an activation format that has to be asked for.
MODES = {
    "bf16": Mode("bf16", "bf16", "bf16"),
    "fp8_block": Mode("fp8_block", "fp8", "fp8_block"),
    "fp8_block_e5m2": Mode("fp8_block", "fp8", "fp8_e5m2_block", _E5M2),
    "mxfp4": Mode("mxfp4", "bf16", "mxfp4_to_bf16"),
    "mxfp4+fp8": Mode("mxfp4", "fp8", "mxfp4_to_fp8"),
    "nvfp4": Mode("nvfp4", "bf16", "nvfp4_to_bf16"),
    "int4": Mode("int4", "bf16", "int4_by_32_to_bf16"),
    "int4_128": Mode("int4", "bf16", "int4_by_128_to_bf16", _BY_128),
    "int4_128+fp8": Mode("int4", "fp8", "int4_by_128_to_fp8", _BY_128),
    "fp8_tensor": Mode("fp8_tensor", "fp8", "fp8_block"),
    "fp8_tensor+bf16": Mode("fp8_tensor", "bf16", "bf16"),
    "fp8_tensor_e5m2": Mode("fp8_tensor", "fp8", "fp8_e5m2_block", _E5M2),
    "fp8_tensor_e5m2+bf16": Mode("fp8_tensor", "bf16", "bf16", _E5M2),
    "fp8_channel": Mode("fp8_channel", "fp8", "fp8_block"),
    "fp8_channel+bf16": Mode("fp8_channel", "bf16", "bytes_to_bf16"),
    "fp8_block+bf16": Mode("fp8_block", "bf16", "bytes_to_bf16"),
    "int8": Mode("int8", "bf16", "bytes_to_bf16", _BY_128),
    "uint4": Mode("int4", "bf16", "uint4_by_32_to_bf16", zero_points=True),
    "uint4_64": Mode("int4", "bf16", "uint4_by_64_to_bf16", {"group_size": 64}, zero_points=True),
    "mxfp8": Mode("mxfp8", "fp8", "fp8_block"),
    "mxfp8+bf16": Mode("mxfp8", "bf16", "bf16"),
    "mxfp8_e5m2": Mode("mxfp8", "fp8", "fp8_e5m2_block", _E5M2),
    "mxfp8_e5m2+bf16": Mode("mxfp8", "bf16", "bf16", _E5M2),
}

CHECKPOINTS = [name for name, mode in MODES.items() if "+" not in name and not mode.zero_points]
FOUR_BIT = [name for name, mode in MODES.items() if mode.format in ("mxfp4", "nvfp4", "int4")]
ONE_FOR_EACH_KERNEL = ["bf16", "fp8_block", "fp8_block_e5m2", "fp8_channel", "int8", *FOUR_BIT]
