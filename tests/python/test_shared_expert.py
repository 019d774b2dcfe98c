"""A shared expert in a layer's own launch, against the uncut expert in the oracle."""

from dataclasses import replace

import pytest
import torch

from layer_modes import MODES
from layer_oracle import references
from layer_problem import ERROR_BOUND, Problem, map_tensors, same_bits
from moe_ep import (
    BootstrapConfig,
    FleetAlgoKnobFaultTolerance,
    Formula,
    MoEEpConfigError,
    MoEEpMegaLayer,
    MoEEpRoutingError,
    MoEEpTensors,
    quantize,
    run_ranks,
)
from several_hosts import needs_nixl, run_on_hosts

ALONE = BootstrapConfig(1, 0)


class Shared:
    """Routed experts, and a shared one that is `pieces` times as wide."""

    def __init__(self, device, mode_name="bf16", pieces=2, **sizes):
        self.routed, self.pieces = Problem(device, mode_name, **sizes), pieces
        self.wide = self.another(seed=1)

    def another(self, seed):
        width = self.pieces * self.routed.intermediate
        return replace(self.routed, experts=1, top_k=1, intermediate=width, seed=seed)

    def layer(self, bootstrap=ALONE, shared=None, fleet_knobs=(), **options):
        routed = self.routed
        backend = routed.backend(**options)
        backend.shared_expert = shared or self.wide.pack
        pack = routed.shard(bootstrap.rank, bootstrap.world_size)
        return MoEEpMegaLayer(bootstrap, routed.fleet(), pack, backend, fleet_knobs=fleet_knobs)

    def batch(self, tokens):
        t, routed = self.routed.batch(tokens), self.routed
        ids = routed.experts + torch.arange(self.pieces, dtype=torch.int32, device=routed.device)
        gates = (0.5 + routed.uniform(tokens, 1)).expand(-1, self.pieces)
        return MoEEpTensors(
            t.hidden_states,
            torch.cat([t.topk_ids, ids.expand(tokens, -1)], 1),
            torch.cat([t.topk_weights, gates], 1),
        )

    def assert_accurate(self, t, y, wide=None):
        top_k, activations = self.routed.top_k, self.routed.mode.activation_format
        options = self.routed.options | {"activation_format": activations}
        x, ids, weights = t.hidden_states, t.topk_ids, t.topk_weights
        exact = references(self.routed.pack, x, ids[:, :top_k], weights[:, :top_k], **options)[0]
        gate = torch.zeros_like(ids[:, -1:]), weights[:, -1:]
        exact = exact + references((wide or self.wide).pack, x, *gate, **options)[0]
        assert (y - exact).norm() <= ERROR_BOUND[activations] * exact.norm()


@pytest.mark.parametrize("mode_name", MODES)
def test_every_format_is_cut_or_refused(device, mode_name):
    problem = Shared(device, mode_name, biases=True)
    mode = problem.routed.mode
    usual = "fp8" if "fp8" in mode.format else "bf16"
    if mode.format == "mxfp8" or mode.activation_format != usual:
        with pytest.raises(MoEEpConfigError, match="cannot run with the routed ones"):
            problem.layer()
        return
    layer = problem.layer()
    assert layer.describe()["shared_slots"] == 2
    for t in problem.batch(3), problem.batch(16):
        problem.assert_accurate(t, layer(t))
    layer.check()


@pytest.mark.parametrize(
    "options", [{"w13_order": "interleaved"}, {"w13_order": "up_gate"}, {"activation": "relu2"}]
)
def test_any_rows_and_strides(device, options):
    problem = Shared(device, "fp8_block", 3, options=options)
    transposed = map_tensors(lambda each: each.mT.contiguous().mT, problem.wide.pack)
    t = problem.batch(16)
    problem.assert_accurate(t, problem.layer(shared=transposed)(t))


@pytest.mark.parametrize("knobs", [(), (FleetAlgoKnobFaultTolerance(),)])
def test_each_rank_runs_its_own_and_rebalancing_leaves_it(device, knobs):
    problem = Shared(device, capacity=200)
    batches = [problem.batch(tokens) for tokens in (1, 0, 200, 9)]
    wides = [problem.another(seed) for seed in range(4)]  # They tell which rank ran it.

    def rank(bootstrap):
        t, options = batches[bootstrap.rank], {"spare_slots": 1, "batch_invariant": True}
        layer = problem.layer(bootstrap, wides[bootstrap.rank].pack, knobs, **options)
        before = layer(t)
        load = layer.expert_load()
        assert layer.placement.shape == (4, 3) and len(layer.read_weights().w13) == 2
        assert layer.rebalance(torch.tensor([90, 80, 1, 1, 1, 1, 1, 1]))["moved"] > 0
        after = layer(t)
        layer.check()
        return before, after, load, layer

    results = run_ranks(rank, 4, device)
    for t, wide, (before, after, *_) in zip(batches, wides, results, strict=True):
        problem.assert_accurate(t, before, wide)
        assert same_bits(before, after)
    routes = torch.cat([t.topk_ids[:, :2] for t in batches]).flatten()
    assert sum(load for _, _, load, _ in results).tolist() == routes.bincount().tolist()


@pytest.mark.parametrize("hosts", ["aa", pytest.param("aabb", marks=needs_nixl)])
def test_on_one_host_and_on_several(device, hosts):
    problem = Shared(device)
    batches = [problem.batch(1 + 5 * rank) for rank in range(len(hosts))]
    wides = [problem.another(seed) for seed in range(len(hosts))]

    def rank(bootstrap):
        layer = problem.layer(bootstrap, wides[bootstrap.rank].pack)
        y = layer(batches[bootstrap.rank])
        layer.check()
        return y, layer

    for t, wide, (y, _) in zip(batches, wides, run_on_hosts(rank, hosts, device), strict=True):
        problem.assert_accurate(t, y, wide)


def test_it_follows_the_layer_to_another_group():
    problem = Shared("cpu")
    t, layers = problem.batch(8), [problem.layer(), problem.layer()]

    def rank(bootstrap):
        layer = layers[bootstrap.rank]
        assert layer.update_topology(bootstrap) == []
        return layer(t)

    for y in run_ranks(rank, 2):
        problem.assert_accurate(t, y)


def test_it_has_an_update_of_its_own(device):
    problem = Shared(device, biases=True)
    layer, t, new = problem.layer(), problem.batch(8), problem.another(seed=5)
    layer.update_shared_expert(new.pack)
    layer.update_weights(problem.routed.pack)
    for pack, message in [
        (replace(new, intermediate=128).pack, "has a width of 128, but the layer's has 256"),
        (replace(new, intermediate=160).pack, "width of 160 cannot be cut into pieces of 128"),
        (replace(new, hidden=128).pack, "hidden size is 128, and theirs 256"),
        (replace(new, experts=2).pack, "it has 2 experts"),
        (replace(new.pack, formula=Formula(clamp=1.0)), "another formula"),
        (replace(new.pack, w2_bias=None), "w2_bias is missing"),
    ]:
        with pytest.raises(MoEEpConfigError, match=message):
            layer.update_shared_expert(pack)
    problem.assert_accurate(t, layer(t), new)
    with pytest.raises(MoEEpConfigError, match="built without a shared expert"):
        problem.routed.layer().update_shared_expert(new.pack)
    t.topk_ids[0, 0] = problem.routed.experts + problem.pieces
    with pytest.raises(MoEEpRoutingError):
        layer(t)
        layer.check()


def test_a_batch_without_routes_to_it_still_takes_it(device):
    problem = Shared(device)
    layer, whole = problem.layer(), problem.batch(8)
    whole.topk_weights[:, 2:] = 1
    t = MoEEpTensors(whole.hidden_states, whole.topk_ids[:, :2], whole.topk_weights[:, :2])
    layer.warmup()
    problem.assert_accurate(whole, layer(t))
    with pytest.raises(MoEEpConfigError, match=r"top_k is 2\. .* or 2 more"):
        layer(replace(t, topk_weights=whole.topk_weights))
    t.topk_ids[0, 0] = problem.routed.experts
    with pytest.raises(MoEEpRoutingError):
        layer(t)
        layer.check()


def test_an_update_is_converted_and_saved(device):
    problem = Shared(device, "fp8_block")
    layer, restored, t = problem.layer(), problem.layer(), problem.batch(8)
    new = replace(problem.another(seed=5), mode_name="bf16")
    layer.update_shared_expert(new.pack)
    restored.update_shared_expert(quantize(new.pack, "fp8_block"))
    assert same_bits(restored(t), layer(t))
    restored = problem.layer()
    restored.load_state_dict(layer.state_dict())
    assert same_bits(restored(t), layer(t))
    with pytest.raises(MoEEpConfigError, match="and 2 shared"):
        problem.routed.layer().load_state_dict(layer.state_dict())


def test_its_routes_count_towards_the_limit_of_a_token():
    Shared("cpu", experts=32, top_k=30).layer()
    with pytest.raises(MoEEpConfigError, match="top_k is 31, and shared_expert takes 2 more"):
        Shared("cpu", experts=32, top_k=31).layer()


def test_what_would_change_its_values_is_refused():
    with pytest.raises(MoEEpConfigError, match="cannot be cut into pieces of 64"):
        Shared("cpu", "fp8_block", intermediate=64).layer()
    for options in {"weight_format": "fp8_block"}, {"combine_dtype": "fp8"}:
        with pytest.raises(MoEEpConfigError, match="Give it a layer of its own"):
            Shared("cpu").layer(**options)
