"""Reads the routed experts of Hugging Face safetensors checkpoints."""

from moe_ep.checkpoint.experts import load_experts

__all__ = ["load_experts"]
