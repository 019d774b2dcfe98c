"""Seeded weights and tokens, layers built on them, and the accuracy promise as an assertion."""

from dataclasses import dataclass, field

import torch

from layer_oracle import quantize_blocks, quantize_halves, reference
from moe_ep import (
    AutoMegaMoeConfig,
    BootstrapConfig,
    FleetParams,
    MegaConfig,
    MoEEpLayer,
    MoEEpTensors,
    MoEWeightPack,
    run_ranks,
)

ERROR_BOUND = {"bf16": 1e-2, "fp8_block": 7e-2}
ROUNDED_ERROR_BOUND = 1.5e-2
# CPU ranks may share few cores with other jobs; a GPU that waits this long has hung.
TIMEOUT_S = {"cpu": 60.0, "cuda": 3.0}


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(a.view(torch.int16), b.view(torch.int16))


def rows(t, index):
    return MoEEpTensors(t.hidden_states[index], t.topk_ids[index], t.topk_weights[index])


def joined(batches):
    fields = [(t.hidden_states, t.topk_ids.long(), t.topk_weights) for t in batches]
    return MoEEpTensors(*map(torch.cat, zip(*fields, strict=True)))


@dataclass
class Problem:
    device: str
    weight_format: str = "bf16"
    ranks: int = 2
    experts: int = 8
    top_k: int = 2
    hidden: int = 256
    intermediate: int = 128
    capacity: int = 16
    seed: int = 0
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        self.random = torch.Generator(self.device).manual_seed(self.seed)
        w13 = self._matrices(2 * self.intermediate, self.hidden)
        w2 = self._matrices(self.hidden, self.intermediate)
        self.source = self.pack = MoEWeightPack(w13, w2)
        if self.weight_format == "fp8_block":
            (w13, w13_scale), (w2, w2_scale) = quantize_halves(w13), quantize_blocks(w2)
            self.pack = MoEWeightPack(w13, w2, w13_scale, w2_scale)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.random, device=self.device)

    def _normal(self, *shape):
        """Magnitudes differ between runs of 32 channels, so that a misplaced scale shows."""
        values = torch.randn(shape, generator=self.random, device=self.device)
        gains = 0.5 + self.uniform(*shape[:-1], shape[-1] // 32, 1)
        return (values.unflatten(-1, (-1, 32)) * gains).flatten(-2)

    def _matrices(self, height, width):
        gains = 0.5 + self.uniform(self.experts, height // 32, 1)
        values = self._normal(self.experts, height, width) * gains.repeat_interleave(32, 1)
        return (values * width**-0.5).bfloat16()

    def batch(self, tokens, ids=None):
        """Random tokens, with distinct random experts unless `ids` is given."""
        if ids is None:
            ids = self.uniform(tokens, self.experts).argsort(1)[:, : self.top_k].int().contiguous()
        return MoEEpTensors(
            self._normal(tokens, self.hidden).bfloat16(),
            torch.as_tensor(ids, device=self.device),
            0.1 + self.uniform(tokens, self.top_k),
        )

    def batches(self, counts=None):
        return [self.batch(count) for count in counts or [self.capacity] * self.ranks]

    def shard(self, rank, ranks=None):
        count = self.experts // (ranks or self.ranks)
        tensors = (self.pack.w13, self.pack.w2, self.pack.w13_scale, self.pack.w2_scale)
        mine = slice(rank * count, (rank + 1) * count)
        return MoEWeightPack(*(None if tensor is None else tensor[mine] for tensor in tensors))

    def fleet(self):
        return FleetParams(self.experts, self.capacity, self.hidden)

    def backend(self, **options):
        sizes = {"intermediate_size": self.intermediate, "top_k": self.top_k}
        defaults = sizes | {"timeout_s": TIMEOUT_S[self.device]}
        return MegaConfig(AutoMegaMoeConfig(**defaults | self.options | options))

    def layer(self, bootstrap=None, weights=None, **options):
        bootstrap = bootstrap or BootstrapConfig(world_size=1, rank=0)
        weights = weights or self.shard(bootstrap.rank, bootstrap.world_size)
        return MoEEpLayer(bootstrap, self.fleet(), weights, backend=self.backend(**options))

    def run(self, *calls):
        """Makes the calls, each a batch per rank, back to back. Returns outputs[call][rank]."""

        def work(bootstrap):
            layer = self.layer(bootstrap)
            outputs = [layer(batches[bootstrap.rank]) for batches in calls]
            layer.check()
            return outputs

        return list(zip(*run_ranks(work, len(calls[0]), self.device), strict=True))

    def run_checked(self, *calls):
        outputs = self.run(*calls)
        self.assert_accurate([t for call in calls for t in call], [y for ys in outputs for y in ys])
        return outputs

    def assert_accurate(self, batches, outputs):
        for t, y in zip(batches, outputs, strict=True):
            assert (y.dtype, y.device.type) == (torch.bfloat16, self.device)
            assert y.shape == (t.num_tokens, self.hidden)
        t, y = joined(batches), torch.cat(list(outputs)).double()
        inputs = (self.pack, t.hidden_states, t.topk_ids, t.topk_weights)
        clamp, bound = self.options.get("clamp"), ERROR_BOUND[self.weight_format]

        exact = reference(*inputs, clamp=clamp)
        errors, norms = (y - exact).norm(dim=1), exact.norm(dim=1)
        wrong = (~(errors <= 2 * bound * norms)).nonzero().flatten()
        assert len(wrong) == 0, (
            f"{len(wrong)} of {len(y)} tokens are wrong. The first: {wrong[:8].tolist()}, "
            f"ids {t.topk_ids[wrong[:8]].tolist()}, errors {(errors / norms)[wrong[:8]].tolist()}"
        )
        assert errors.norm() <= bound * norms.norm()
        rounded = reference(*inputs, clamp=clamp, round_as=self.weight_format)
        assert (y - rounded).norm() <= min(bound, ROUNDED_ERROR_BOUND) * rounded.norm()
