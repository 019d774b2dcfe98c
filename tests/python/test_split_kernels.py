"""The split path's expert kernels, built in and plugged in, on thread ranks."""

import runpy
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import format_oracle
from emulation_oracle import Rounding, encode
from layer_problem import TIMEOUT_S, Problem, joined, map_tensors, rows, same_bits
from moe_ep import (
    AutoExpertsConfig,
    BootstrapConfig,
    CombineInputParams,
    FleetAlgoKnobQuantization,
    FusedMoeKernelConfig,
    IdentityConfig,
    MoEEpConfigError,
    MoEEpLayer,
    MoEWeightPack,
    QuantType,
    Sm100_Mxfp8_Mxfp4_Bf16_Cutedsl_SplitConfig,
    SplitConfig,
    SplitKernelContext,
    create_fleet,
    kernel_requires_weights,
    run_ranks,
    run_split_kernel,
)
from moe_ep.backends.split.kernels import AutoExpertsKernel, IdentityKernel
from moe_ep.core.kernel.base import SplitKernelBackend
from moe_ep.core.kernel.registry import create_split_kernel, register_split_kernel
from split_oracle import LAYOUTS, TWO_ROUNDINGS, Round, from_wire, hard_batches, params_of, to_wire

ALONE = BootstrapConfig(1, 0)
FP8 = [FleetAlgoKnobQuantization({QuantType.FP8E4M3})]
Variant = Enum("Variant", {"BF16": 0, "MXFP8": 3, "NVFP4": 4, "W4A16": 7})
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def run(problem, layout, kernel, batches, knobs=(), pack=None):
    """The outputs of all ranks. `kernel` is a config, or gives the one of a rank."""

    def work(bootstrap):
        rank, local = bootstrap.rank, problem.experts // len(batches)
        weights = map_tensors(lambda t: t[rank * local : (rank + 1) * local], pack or problem.pack)
        backend = SplitConfig("peer", kernel(rank) if callable(kernel) else kernel)
        layer = MoEEpLayer(bootstrap, params_of(problem, layout), weights, knobs, backend)
        y = layer(batches[rank])
        layer.check()
        return y, layer

    return [y for y, _ in run_ranks(work, len(batches), problem.device)]


def auto(problem, **options):
    options = problem.options | {"timeout_s": TIMEOUT_S[problem.device]} | options
    return AutoExpertsConfig(problem.intermediate, **options)


def fused(problem, variant, rank=0, ranks=2, **changes):
    local = problem.experts // ranks
    parts = {
        "routing": {"num_experts": problem.experts, "top_k": problem.top_k},
        "experts": {
            "intermediate_size": problem.intermediate,
            "local_expert_offset": rank * local,
            "local_num_experts": local,
        },
        "quant": {"variant": variant, "per_token_scale": None},
        "finalize": {"do_finalize": True},
    }
    for fields in parts.values():
        fields.update({name: value for name, value in changes.items() if name in fields})
    records = {name: SimpleNamespace(**fields) for name, fields in parts.items()}
    return FusedMoeKernelConfig(SimpleNamespace(**records))


def up_first(pack):
    def swapped(tensor):
        return format_oracle.concatenate(tensor.chunk(2, 1)[::-1], 1)

    scale = None if pack.w13_scale is None else swapped(pack.w13_scale)
    return replace(pack, w13=swapped(pack.w13), w13_scale=scale)


def assert_rounds_as(rounding, pack, batches, outputs):
    t = joined(batches)
    t = type(t)(t.hidden_states.cpu(), t.topk_ids.cpu(), t.topk_weights.cpu())
    expected = rounding.forward(map_tensors(torch.Tensor.cpu, pack), t, len(batches)).double()
    assert (torch.cat(outputs).cpu() - expected).norm() < 1.5e-2 * expected.norm()


@each_layout
def test_every_weight_format(device, mode, layout):
    problem = Problem(device, mode, experts=4, top_k=3)
    batches = hard_batches(problem, [16, 5])
    problem.assert_accurate(batches, run(problem, layout, auto(problem), batches))


@pytest.mark.parametrize("layout", ["expert_major", "high_throughput"])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "swiglu_oai", "w13_order": "interleaved"},
        {"activation": "relu2"},
        {"clamp": 0.5, "w13_order": "up_gate"},
        {"apply_weight_on_input": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_and_biases(device, layout, options):
    top_k = 1 if "apply_weight_on_input" in options else 2
    problem = Problem(
        device, top_k=top_k, hidden=160, intermediate=96, options=options, biases=True
    )
    batches = hard_batches(problem, [16, 5])
    problem.assert_accurate(batches, run(problem, layout, auto(problem), batches))


@each_layout
def test_fp8_dispatch_feeds_either_kind_of_kernel(device, layout):
    problem = Problem(device, "fp8_block")
    batches = hard_batches(problem, [16, 5])
    plain, narrow = (run(problem, layout, auto(problem), batches, knobs) for knobs in ((), FP8))
    assert same_bits(torch.cat(plain), torch.cat(narrow))

    problem = Problem(device)
    outputs = run(problem, layout, auto(problem), batches, FP8)
    for t in batches:
        t.hidden_states = from_wire(*to_wire(t.hidden_states, False)).bfloat16()
    problem.assert_accurate(batches, outputs)


def test_expert_major_is_batch_invariant_and_the_others_refuse(device, weight_format):
    problem = Problem(device, weight_format, ranks=4, top_k=4)
    kernel, batches = auto(problem, batch_invariant=True), problem.batches([16, 0, 5, 1])
    together = run(problem, "expert_major", kernel, batches)[2][3:4]
    (alone,) = run(problem, "expert_major", kernel, [rows(batches[2], slice(3, 4))])
    assert same_bits(together, alone)
    with pytest.raises(MoEEpConfigError, match=r"batch_invariant.*rank_major"):
        run(problem, "rank_major", kernel, batches)


@each_layout
def test_nan_reaches_no_other_token(device, weight_format, layout):
    problem = Problem(device, weight_format)
    batches = problem.batches()
    clean = run(problem, layout, auto(problem), batches)
    for t in batches:
        t.hidden_states[5:], t.topk_weights[5:], t.topk_ids[10:] = torch.nan, torch.inf, -1
    for y, expected in zip(run(problem, layout, auto(problem), batches), clean, strict=True):
        assert same_bits(y[:5], expected[:5])
        assert not y[10:].any()


@each_layout
def test_fused_moe_reads_up_then_gate(device, layout):
    problem = Problem(device, options={"w13_order": "up_gate"})
    batches = hard_batches(problem, [16, 5])
    outputs = run(problem, layout, lambda rank: fused(problem, Variant.BF16, rank), batches)
    problem.assert_accurate(batches, outputs)

    def gate_first(rank):
        return replace(fused(problem, 0, rank), w13_order="gate_up")

    swapped = run(problem, layout, gate_first, batches, pack=up_first(problem.pack))
    assert same_bits(torch.cat(swapped), torch.cat(outputs))


@each_layout
@pytest.mark.parametrize(
    ("variant", "activations"), [(Variant.NVFP4, "nvfp4"), (Variant.W4A16, "bf16")]
)
def test_fused_moe_in_nvfp4(device, layout, variant, activations):
    problem = Problem(device)
    batches, source = hard_batches(problem, [16, 5]), problem.source
    # Small enough that a global scale would change how the weights round.
    source = replace(source, w2=source.w2 / 8)
    (w13, w13_scale), (w2, w2_scale) = (
        (part.unflatten(0, (len(w), -1)) for part in encode(w.flatten(0, 1).float(), "nvfp4")[:2])
        for w in (source.w13, source.w2)
    )
    pack = MoEWeightPack(w13, w2, w13_scale, w2_scale)
    outputs, prequantized = (
        run(problem, layout, lambda r: fused(problem, variant, r), batches, pack=up_first(given))
        for given in (source, pack)
    )
    assert_rounds_as(Rounding("nvfp4", activations, weight_first=False), pack, batches, outputs)
    assert same_bits(torch.cat(outputs), torch.cat(prequantized))


@pytest.mark.parametrize("variant", [Variant.NVFP4, Variant.W4A16])
def test_fused_moe_converts_new_weights_as_it_did_the_first(device, variant):
    problem = Problem(device, ranks=1, experts=4)
    t, source = problem.batch(16), replace(problem.source, w2=problem.source.w2 / 8)
    backend = SplitConfig("peer", fused(problem, variant, ranks=1))
    built, updated = (
        MoEEpLayer(ALONE, problem.fleet(), pack, backend=backend)
        for pack in (source, problem.source)
    )
    updated.update_weights(source)
    assert same_bits(updated(t), built(t))


@each_layout
def test_fp8_by_fp4_has_the_same_bits_with_mxfp8_dispatch(device, layout):
    problem, config = Problem(device, "mxfp4"), Sm100_Mxfp8_Mxfp4_Bf16_Cutedsl_SplitConfig
    batches = hard_batches(problem, [16, 5])
    outputs, narrow = (
        run(problem, layout, config(mxfp8_dispatch=flag), batches, pack=up_first(pack))
        for flag, pack in ((False, problem.source), (True, problem.pack))
    )
    assert_rounds_as(Rounding("mxfp4", "mxfp8", weight_first=False), problem.pack, batches, outputs)
    assert same_bits(torch.cat(outputs), torch.cat(narrow))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts": 16}, "routing.num_experts is 16; pass 8"),
        ({"local_num_experts": 4}, "local_num_experts is 4; pass 8"),
        ({"local_expert_offset": 4}, "local_expert_offset is 4; pass 0"),
        ({"do_finalize": False}, "do_finalize is False"),
        ({"variant": Variant.MXFP8}, "variant is .*MXFP8.*W4A16"),
        ({"top_k": None}, "routing.top_k is None"),
        ({"intermediate_size": 64}, "intermediate_size 64"),
    ],
)
def test_fused_moe_refuses_what_does_not_fit(changes, message):
    problem = Problem("cpu")
    kernel = fused(problem, **{"variant": Variant.BF16, "ranks": 1} | changes)
    with pytest.raises(MoEEpConfigError, match=message):
        run(problem, "expert_major", kernel, [problem.batch(1)])


def test_what_else_kernels_refuse_or_warn_of():
    problem = Problem("cpu")
    batches, narrow = [problem.batch(1)], Sm100_Mxfp8_Mxfp4_Bf16_Cutedsl_SplitConfig()
    with pytest.raises(MoEEpConfigError, match="moe_config is a object without routing"):
        run(problem, "expert_major", FusedMoeKernelConfig(object()), batches)
    with pytest.raises(MoEEpConfigError, match=r"mxfp8_dispatch.*FleetAlgoKnobQuantization"):
        run(problem, "expert_major", replace(narrow, mxfp8_dispatch=True), batches, FP8)
    with pytest.warns(UserWarning, match="per_token_scale"):
        run(problem, "rank_major", fused(problem, 4, ranks=1, per_token_scale=True), batches)


@dataclass
class Named:
    kernel_name: str


@register_split_kernel("identity in Python")
class _Identity(IdentityKernel):
    def compute(self, ctx):
        return super().compute(ctx)


@register_split_kernel("negated experts")
class _Negated(AutoExpertsKernel):
    def compute(self, ctx):
        return super().compute(ctx).neg_()


@register_split_kernel("half rows")
class _HalfRows(SplitKernelBackend):
    """Sends the first half of each token, and returns it twice."""

    kernel_name = classmethod(lambda cls: "half rows")
    requires_weights = classmethod(lambda cls: False)

    def pack_dispatch_payload(self, x):
        return x[:, : x.shape[1] // 2]

    def compute(self, ctx):
        return ctx.expert_tensors.repeat(1, 1, 2)


@each_layout
@pytest.mark.parametrize("knobs", [(), FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("kernel", [IdentityConfig(), Named("identity in Python")], ids=repr)
def test_identity(device, layout, knobs, kernel):
    problem = Problem(device, top_k=3)
    batches = hard_batches(problem, [16, 5])
    t, y = joined(batches), torch.cat(run(problem, layout, kernel, batches, knobs))
    if layout == "expert_major":
        gains = (t.topk_weights * (t.topk_ids >= 0)).sum(1)
    else:  # The weights are the kernel's to apply, so each rank that gets a token adds it once.
        gains = sum((t.topk_ids // 4 == rank).any(1) for rank in range(2))
    x = from_wire(*to_wire(t.hidden_states, False)) if knobs else t.hidden_states
    torch.testing.assert_close(y.double(), x.double() * gains[:, None], **TWO_ROUNDINGS)


@each_layout
def test_a_subclass_of_a_built_in_kernel_is_called(device, layout):
    problem = Problem(device)
    batches, kernel = hard_batches(problem, [16, 5]), auto(problem, kernel_name="negated experts")
    problem.assert_accurate(batches, [-y for y in run(problem, layout, kernel, batches)])


def test_a_payload_travels_in_place_of_the_tokens(device):
    problem = Problem(device)
    batches = problem.batches([16, 5])
    t, y = joined(batches), torch.cat(run(problem, "expert_major", Named("half rows"), batches))
    expected = t.hidden_states[:, :128].repeat(1, 2).double() * t.topk_weights.sum(1, True)
    torch.testing.assert_close(y.double(), expected, **TWO_ROUNDINGS)


@each_layout
def test_experts_run_between_a_fleets_own_calls(device, layout):
    problem = Problem(device)
    params, t = params_of(problem, layout), hard_batches(problem, [13])[0]
    kernel = create_split_kernel(auto(problem))
    kernel.preprocess_weights(problem.pack, params)
    each = Round(problem, layout, 0, [t])
    handle = each.handle(create_fleet(ALONE, params, backend="peer"))
    got = handle.dispatch(each.tokens)
    routes = got.recv_topk_idx, got.recv_topk_weights
    # The rows' shape decides how many are computed, not num_tokens.
    results = kernel.compute(SplitKernelContext(got.expert_tensors, 0, params, *routes))
    problem.assert_accurate([t], [handle.combine(CombineInputParams([results])).x])


def test_running_a_kernel_by_its_config():
    problem = Problem("cpu")
    ctx = SplitKernelContext(torch.ones(8, 16, 256).bfloat16(), 16, problem.fleet())
    assert run_split_kernel(IdentityConfig(), ctx) is ctx.expert_tensors
    assert [*map(kernel_requires_weights, (IdentityConfig(), auto(problem)))] == [False, True]
    with pytest.raises(MoEEpConfigError, match="has no weights"):
        run_split_kernel(auto(problem), ctx)
    with pytest.raises(KeyError, match=r"'unknown'.*identity"):
        run_split_kernel(Named("unknown"), ctx)


def test_the_example(device):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "split_kernel.py")
    problem = Problem(device, ranks=4)
    batches = hard_batches(problem, [16, 0, 5, 1])
    for layout in LAYOUTS:
        outputs = run(problem, layout, example["TorchExpertsConfig"](), batches)
        problem.assert_accurate(batches, outputs)
    example["check"]("its own check", problem.fleet(), device)
