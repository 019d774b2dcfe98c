"""Runs vLLM's model classes on CPU ranks. Import it before anything else of vLLM's."""

import os
import sys
from contextlib import contextmanager

import torch
import vllm.platforms

from vllm_platform import Host

vllm.platforms.current_platform = Host()

# ruff: noqa: E402
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    init_distributed_environment,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins

from moe_ep.integrations.vllm import register

RANK = int(os.environ["RANK"])
os.environ["VLLM_MLA_DISABLE"] = "1"  # Attention is only built, and never run.
registry._run_in_subprocess = lambda inspect: inspect()  # Saves an import of vLLM for each model.


class TakesAnyActivation:
    """vLLM has experts without a gate only on GPUs."""

    def __getattr__(self, name):
        return (lambda: True) if name == "is_cuda_alike" else getattr(Host(), name)


@contextmanager
def running(config):
    torch.set_num_threads(1)
    load_general_plugins()
    register()  # A checkout that is not installed has no entry point.
    sys.modules[
        "vllm.model_executor.layers.fused_moe.config"
    ].current_platform = TakesAnyActivation()
    with set_current_vllm_config(config), torch.no_grad():
        if not model_parallel_is_initialized():
            init_distributed_environment(2, RANK, "env://", RANK, "gloo")
            initialize_model_parallel(config.parallel_config.tensor_parallel_size, backend="gloo")
        yield


def passed():
    os.write(1, f"rank {RANK} passed\n".encode())
