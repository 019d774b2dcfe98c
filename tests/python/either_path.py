"""A `Problem` whose layers are built on the mega path, or on a layout of the split path."""

from dataclasses import dataclass, replace

import pytest
import torch

from layer_problem import TIMEOUT_S, Problem, map_tensors
from moe_ep import AutoExpertsConfig, BootstrapConfig, MoEEpLayer, SplitConfig
from split_oracle import LAYOUTS

each_path = pytest.mark.parametrize("path", ["mega", "expert_major"])


@dataclass
class PathProblem(Problem):
    path: str = "mega"
    knobs: tuple = ()

    def fleet(self):
        return replace(super().fleet(), **LAYOUTS.get(self.path, {}))

    def backend(self, **options):
        if self.path == "mega":
            return super().backend(**options)
        options = {"timeout_s": TIMEOUT_S[self.device]} | self.options | options
        return SplitConfig(
            "peer", AutoExpertsConfig(self.intermediate, top_k=self.top_k, **options)
        )

    def layer(self, bootstrap=None, weights=None, **options):
        bootstrap = bootstrap or BootstrapConfig(world_size=1, rank=0)
        weights = weights or self.shard(bootstrap.rank, bootstrap.world_size)
        return MoEEpLayer(bootstrap, self.fleet(), weights, self.knobs, self.backend(**options))

    def has_spans(self):
        return self.path == "mega" and super().has_spans()

    def experts_of(self, ids):
        """A pack of these experts, in this order."""

        def gather(tensor):
            parts = [tensor[expert : expert + 1].view(torch.uint8) for expert in ids]
            return torch.cat(parts or [tensor[:0].view(torch.uint8)]).view(tensor.dtype)

        return map_tensors(gather, self.pack)


def without_experts(t, experts):
    """The batch with no route to these experts."""
    lost = torch.isin(t.topk_ids, torch.tensor(list(experts)).to(t.topk_ids))
    return replace(t, topk_ids=t.topk_ids.masked_fill(lost, -1))
