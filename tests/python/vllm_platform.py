"""A vLLM platform without a GPU. vLLM's wheel has kernels only for GPUs, and ours replace some."""

import torch
from vllm.platforms.interface import Platform, PlatformEnum


def activate():
    return f"{__name__}.Host"


class Host(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"

    @classmethod
    def get_device_name(cls, device_id=0):
        return "cpu"

    @classmethod
    def check_if_supports_dtype(cls, dtype):
        pass

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.cache_config.block_size = 32

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return 0

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def manual_seed_all(cls, seed):
        torch.manual_seed(seed)

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True
