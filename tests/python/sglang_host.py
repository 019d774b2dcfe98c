"""Lets SGLang run on CPUs and on loopback. Import it before anything else of SGLang's."""

import os

os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0|0",  # It wants an entry for each rank, and binds none.
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # The other is built for its own torch.
    "TORCHDYNAMO_DISABLE": "1",
}

import torch
from sglang.srt import platforms
from sglang.srt.platforms.cpu import CpuDeviceMixin

ARGUMENTS = {
    "device": "cpu",
    "host": "127.0.0.1",
    "nccl_port": 1,  # Unused, since ranks meet in a file. Without it, SGLang probes for a free one.
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "disable_cuda_graph": True,
    "context_length": 64,
    "max_total_tokens": 2048,
    "max_running_requests": 64,
    "chunked_prefill_size": 512,
}


class Host(CpuDeviceMixin, platforms.SRTPlatform):
    """SGLang's wheel has kernels only for GPUs. On an unknown platform it uses torch's."""

    _enum = platforms.device_mixin.PlatformEnum.OOT

    def get_default_attention_backend(self):
        return "torch_native"


def implement_on_the_cpu(library, name, function, dispatch_key="", **keywords):
    """SGLang takes an unknown platform's tensors for PrivateUse1's."""
    is_sglangs = library.ns == "sglang" and dispatch_key == "PrivateUse1"
    return implement(library, name, function, "CPU" if is_sglangs else dispatch_key, **keywords)


platforms._current_platform = Host()
implement, torch.library.Library.impl = torch.library.Library.impl, implement_on_the_cpu

# ruff: noqa: E402
from sglang.srt.layers import dp_attention
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, marlin_utils, moe_wna16, w4afp8
from sglang.srt.layers.quantization.awq import awq
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_executor import model_runner
from sglang.srt.models import qwen2_moe
from sglang.srt.models.deepseek_common import attention_backend_handler as deepseek


class Attention(TorchNativeAttnBackend):
    """It takes padded batches, and ignores gpt-oss's sinks, which our checkpoints disable."""

    def get_cuda_graph_seq_len_fill_value(self):
        return 1

    def forward(self, *arguments, sinks=None, **keywords):
        return super().forward(*arguments, **keywords)


ATTENTION_BACKENDS["torch_native"] = ATTENTION_BACKENDS["triton"] = Attention
deepseek.AttentionBackendRegistry.register("torch_native", deepseek._dispatch_mla_subtype)
qwen2_moe.fused_gate_sigmoid_mul_add = lambda x, gate, shared, y: y.add_(
    (x @ gate).sigmoid()[:, None] * shared
)
torch.cpu.empty_cache = lambda: None
dp_attention.memcpy_func = dp_attention.memcpy_cpu
# As on a GPU, MXFP4 is known, and the model keeps its widths.
QUANTIZATION_METHODS["mxfp4"] = Mxfp4Config
model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
# SGLang picks the methods for AWQ and GPTQ that it would on Hopper.
marlin_utils._is_cuda = awq._is_cuda = True
marlin_utils.get_device_capability = moe_wna16.get_device_capability = lambda: (9, 0)
w4afp8.is_layer_skipped = lambda *_: True  # Its dense layers would be FP8, which needs a GPU.
