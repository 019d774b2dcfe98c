"""Seeded weights and tokens, layers built on them, and the accuracy promise as an assertion."""

import math
from dataclasses import dataclass, field, fields, replace

import torch

from format_oracle import concatenate, quantize_matrices, with_zero_points
from layer_modes import MODES
from layer_oracle import references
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

ERROR_BOUND = {"bf16": 1e-2, "fp8": 7e-2}
ROUNDED_ERROR_BOUND = 1.5e-2
# Ranks may share few cores, or a GPU, with other jobs; one that waits this long has hung.
TIMEOUT_S = {"cpu": 60.0, "cuda": 10.0}
# Matrices are made this many values at a time, so that several tests can share a GPU's memory.
VALUES_AT_ONCE = 2**24


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(a.view(torch.int16), b.view(torch.int16))


def tensors_of(pack):
    named = {f.name: getattr(pack, f.name) for f in fields(pack)}
    return {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}


def map_tensors(function, pack):
    return replace(pack, **{name: function(value) for name, value in tensors_of(pack).items()})


def rows(t, index):
    return MoEEpTensors(t.hidden_states[index], t.topk_ids[index], t.topk_weights[index])


def joined(batches):
    parts = [(t.hidden_states, t.topk_ids.long(), t.topk_weights) for t in batches]
    return MoEEpTensors(*map(torch.cat, zip(*parts, strict=True)))


@dataclass
class Problem:
    device: str
    mode_name: str = "bf16"
    ranks: int = 2
    experts: int = 8
    top_k: int = 2
    hidden: int = 256
    intermediate: int = 128
    capacity: int = 16
    seed: int = 0
    options: dict = field(default_factory=dict)
    biases: bool = False

    def __post_init__(self):
        self.mode = MODES[self.mode_name]
        if "+" in self.mode_name:
            self.options = {"activation_format": self.mode.activation_format} | self.options
        gated = self.options.get("activation") != "relu2"
        self.order = self.options.get("w13_order", "gate_up") if gated else None
        self.random = {
            on: torch.Generator(on).manual_seed(self.seed) for on in ("cpu", self.device)
        }
        w13 = self._matrices((2 if gated else 1) * self.intermediate, self.hidden)
        w2 = self._matrices(self.hidden, self.intermediate)
        self.source = MoEWeightPack(w13, w2)
        if self.biases:
            self.source = replace(
                self.source,
                w13_bias=self._normal(*w13.shape[:2]).bfloat16(),
                w2_bias=self._normal(*w2.shape[:2]) / 2,
            )
        self.requantize()

    def requantize(self):
        """Makes `pack` from `source`, with the oracle."""
        tensors = tensors_of(self.source)
        for name, order in [("w13", self.order), ("w2", None)] * (self.mode.format != "bf16"):
            parts = tensors[name].split(max(1, VALUES_AT_ONCE // tensors[name][0].numel()))
            made = (
                quantize_matrices(p, self.mode.format, order, **self.mode.choices) for p in parts
            )
            names = (name, f"{name}_scale", f"{name}_global_scale")
            tensors.update(zip(names, map(concatenate, zip(*made, strict=True)), strict=True))
            if self.mode.zero_points:
                moved = with_zero_points(tensors[name], tensors[f"{name}_scale"])
                tensors[name], tensors[f"{name}_zero_point"] = moved
        self.pack = MoEWeightPack(**tensors)

    def _draw(self, distribution, shape):
        """Small problems are the same on every device, so that only their results can differ."""
        on = "cpu" if math.prod(shape) <= 2**20 else self.device
        return distribution(shape, generator=self.random[on], device=on).to(self.device)

    def uniform(self, *shape):
        return self._draw(torch.rand, shape)

    def _normal(self, *shape):
        """Magnitudes differ between runs of 32 channels, so that a misplaced scale shows."""
        values = self._draw(torch.randn, shape)
        gains = 0.5 + self.uniform(*shape[:-1], shape[-1] // 32, 1)
        return (values.unflatten(-1, (-1, 32)) * gains).flatten(-2)

    def _matrices(self, height, width):
        matrices = torch.empty(
            self.experts, height, width, dtype=torch.bfloat16, device=self.device
        )
        for part in matrices.split(max(1, VALUES_AT_ONCE // (height * width))):
            gains = (0.5 + self.uniform(len(part), height // 32, 1)).repeat_interleave(32, 1)
            part.copy_(self._normal(*part.shape) * gains * width**-0.5)
        return matrices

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
        return map_tensors(lambda tensor: tensor[rank * count : (rank + 1) * count], self.pack)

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

    def run_on_one_and_four_ranks(self, batches):
        """Checks one rank's result for all the batches, and that four ranks give the same bits."""
        ((alone,),) = self.run_checked([joined(batches)])
        (outputs,) = self.run(batches)
        assert len(outputs) == 4
        assert same_bits(torch.cat(outputs), alone)
        return alone

    def has_spans(self):
        is_wide = self.mode.encoding == "mxfp4_to_fp8" and self.hidden >= 4096
        return is_wide and not self.options.get("batch_invariant")

    def assert_accurate(self, batches, outputs):
        for t, y in zip(batches, outputs, strict=True):
            assert (y.dtype, y.device.type) == (torch.bfloat16, self.device)
            assert y.shape == (t.num_tokens, self.hidden)
        t, y = joined(batches), torch.cat(list(outputs)).double()
        inputs = (self.pack, t.hidden_states, t.topk_ids, t.topk_weights)
        bound = ERROR_BOUND[self.mode.activation_format]
        options = self.options | {"activation_format": self.mode.activation_format}
        if self.has_spans():
            options["span"] = 512

        exact, rounded = references(*inputs, **options)
        errors, norms = (y - exact).norm(dim=1), exact.norm(dim=1)
        wrong = (~(errors <= 2 * bound * norms)).nonzero().flatten()
        assert len(wrong) == 0, (
            f"{len(wrong)} of {len(y)} tokens are wrong. The first: {wrong[:8].tolist()}, "
            f"ids {t.topk_ids[wrong[:8]].tolist()}, errors {(errors / norms)[wrong[:8]].tolist()}"
        )
        assert errors.norm() <= bound * norms.norm()
        assert (y - rounded).norm() <= min(bound, ROUNDED_ERROR_BOUND) * rounded.norm()
