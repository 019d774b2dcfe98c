"""Reads the routed experts of Hugging Face safetensors checkpoints."""

from moe_ep.checkpoint.experts import load_experts
from moe_ep.checkpoint.model_config import MoEModelConfig, load_model_config

__all__ = ["MoEModelConfig", "load_experts", "load_model_config"]
