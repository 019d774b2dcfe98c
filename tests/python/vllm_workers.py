"""vLLM's workers for test_vllm_serve.py."""

import os

import torch
from vllm.v1.worker.gpu_worker import Worker


class Informant(Worker):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        if self.vllm_config.additional_config.get("host_each"):
            os.environ["MOE_EP_HOST"] = f"host{self.parallel_config.data_parallel_index}"

    def facts(self):
        balancer = getattr(getattr(self.model_runner, "eplb", None), "state", None)
        models = balancer.model_states.values() if balancer else ()
        parameters = self.get_model().named_parameters()
        return {
            "pid": os.getpid(),
            "model_bytes": self.model_runner.model_memory_usage,
            "expert_bytes": sum(x.nbytes for name, x in parameters if "routed_experts" in name),
            "placement": [model.physical_to_logical_map.tolist() for model in models],
        }


class OneGpuWorker(Informant):
    """Puts every rank on the first GPU."""

    captures = replays = 0

    def init_device(self):
        parallel, kind = self.parallel_config, torch.cuda.CUDAGraph
        end, replay = kind.capture_end, kind.replay
        if parallel.world_size_across_dp > 1:
            # NCCL refuses two ranks of one host on one GPU.
            os.environ["NCCL_HOSTID"] = f"rank{parallel.data_parallel_index}.{self.rank}"
            parallel.assigned_physical_gpu_ids = [0] * parallel.world_size_across_dp

        def count_and_replay(graph):
            self.replays += 1
            replay(graph)

        def count_and_end(graph):
            self.captures += 1
            end(graph)

        kind.capture_end, kind.replay = count_and_end, count_and_replay
        super().init_device()

    def facts(self):
        return super().facts() | {"captures": self.captures, "replays": self.replays}
