"""Whole models' shapes for bench.engine, and a vLLM loader that fills them with random weights."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from bench.generate import QWEN3_30B

_DEVIATION = 0.02
_FP8_DEVIATION = 64
_MX_SCALE = 120  # 2**-7, and random codes have a deviation of 2.9.


def save_config(shape: str, folder: Path) -> None:
    """Qwen3-30B-A3B in bf16 or block FP8, or gpt-oss-20b."""
    config: Any
    if shape == "gptoss":
        config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32)
        config.architectures = ["GptOssForCausalLM"]
        config.quantization_config = {"quant_method": "mxfp4"}
    else:
        config = transformers.Qwen3MoeConfig(num_hidden_layers=48, **QWEN3_30B)
        config.architectures = ["Qwen3MoeForCausalLM"]
    if shape == "qwen3_fp8":
        config.quantization_config = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": [f"model.layers.{n}.mlp.gate" for n in range(48)],
        }
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)


class RandomLoader(DummyModelLoader):
    """vLLM's dummy weights are so small that the router's scores tie. These do not."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            _fill(name, parameter.data)


register_model_loader("random")(RandomLoader)


def _fill(name: str, tensor: torch.Tensor) -> None:
    # With large embeddings and weak attention, a token's experts do not follow its neighbours'.
    deviation = 1 if "embed" in name else _DEVIATION / (10 if "o_proj" in name else 1)
    if tensor.dtype == torch.uint8 and "scale" in name:
        tensor.fill_(_MX_SCALE)
    elif tensor.dtype == torch.uint8:
        tensor.random_()
    elif tensor.dtype == torch.float8_e4m3fn:
        tensor.copy_(torch.empty_like(tensor, dtype=torch.bfloat16).normal_(0, _FP8_DEVIATION))
    elif "scale_inv" in name:
        tensor.fill_(deviation / _FP8_DEVIATION)
    elif "norm" in name or "scale" in name:
        tensor.fill_(1)
    else:
        tensor.normal_(0, deviation)
