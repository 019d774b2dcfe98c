"""What a rank of test_sglang.py runs: SGLang's own model runner, with the plug-in."""

import json
import os
import re
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn import functional

from sglang_host import ARGUMENTS

# isort: split
from safetensors.torch import load_file
from sglang.benchmark import model_batch
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
    CompressedTensorsW4A4Nvfp4MoE,
)
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.model_executor.runner_utils.deepep_adapter import DeepEPCudaGraphRunnerAdapter
from sglang.srt.models.registry import ModelRegistry  # noqa: F401  Imports them all, before forks.
from sglang.srt.runtime_context import get_parallel
from sglang.srt.server_args import ServerArgs
from transformers import AutoModelForCausalLM

from engine_checkpoints import DENSE, misfits, names_that_load, save_misfit, save_narrow
from moe_ep import MoEEpConfigError, MoEWeightPack, dequantize, quantize
from moe_ep.integrations.sglang import hooks, method, register, routing
from served_models import error, experts_of


def start(rank, folder, options=None, **arguments):
    """The runner, and our line of the log."""
    torch.set_num_threads(1)
    os.environ["MOE_EP_SGLANG"] = "1"
    os.environ["MOE_EP_SGLANG_OPTIONS"] = json.dumps({"timeout_s": 60} | (options or {}))
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
    register()
    settings = ServerArgs(model_path=str(folder / "first"), **ARGUMENTS | arguments)
    settings.resolve_once()
    with (
        mock.patch.object(model_batch, "get_tokenizer"),
        mock.patch.object(hooks, "_logger") as log,
    ):
        ports = SimpleNamespace(nccl_port=settings.nccl_port)
        runner, *_ = model_batch._load_rank_model(settings, ports, rank, rank, False)
    (call,) = log.info.call_args_list
    return runner.torch_runner, call.args[1]


def reference(folder):
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(f"{folder}.plain", **options)


def experts_in(runner):
    return [module for module in runner.model.modules() if isinstance(module, FusedMoE)]


def logits_error(runner, stock):
    """The median over 24 prompts, at their ends and a token later. Rounding reroutes a few."""
    torch.manual_seed(get_parallel().attn_dp_rank)
    prompts = [torch.randint(256, (3 + i,)).tolist() for i in range(24)]
    runner.req_to_token_pool.clear()
    runner.token_to_kv_pool_allocator.clear()
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(0, 0, prompts)
    for request in requests:
        request.rid = str(request.rid)
    tokens, first, batch = model_batch.extend(requests, runner)
    first, tokens = first.clone(), tokens.clone()
    _, second = model_batch.decode(tokens, batch, runner)
    pairs = zip(prompts, tokens.tolist(), strict=False)
    expected = [stock(torch.tensor([[*x, token]])).logits[0, -2:] for x, token in pairs]
    found = torch.stack([first[:24], second[:24]], 1)
    return error(found, torch.stack(expected)).view(-1, 2).median(0).values.max().item()


def experts_error(runner, stock):
    """The worst token's, under one routing for both. The last rows are padding, full of NaN."""
    worst = 0.0
    for ours, theirs in zip(experts_in(runner), experts_of(stock), strict=True):
        travels = ours.quant_method.travels
        torch.manual_seed(get_parallel().tp_rank if travels else 0)
        x = torch.randn(19, ours.hidden_size).to(ours.params_dtype)
        weights, ids = torch.randn(19, 8).softmax(1).topk(2)
        expected = theirs(x.float(), ids, weights)[:16]
        x[16:], weights[16:], ids[16:] = torch.nan, torch.nan, -1
        y = ours(x, StandardTopKOutput(weights, ids.int(), None))
        assert y.dtype == x.dtype
        y = y.float()
        if not travels and not ours.reduce_results:
            y = get_parallel().tp_group.all_reduce(y)
        assert not y[16:].any()
        worst = max(worst, error(y[:16], expected).max().item())
    return worst


@contextmanager
def dropping_routes():
    """The control: our layers never see a token's second expert."""
    forward = method.forward_in_pieces

    def drop(layer, t, *arguments):
        t.topk_ids[:, 1] = -1
        return forward(layer, t, *arguments)

    with mock.patch.object(method, "forward_in_pieces", drop):
        yield


def addresses_in(runner):
    return [x.data_ptr() for experts in experts_in(runner) for x in experts.parameters()]


def state_of(runner):
    return [x.detach().flatten().view(torch.uint8).clone() for x in runner.model.parameters()]


def assert_refuses_misfits(rank, folder, runner):
    """From disk or in a list, not a bit changes."""
    before, updater = state_of(runner), runner.weight_updater
    narrow = save_narrow(folder, f"narrow{rank}")
    answers = [(updater.update_weights_from_disk(narrow, "auto"), "has the shape")]
    for tensors, message in misfits(folder):
        if "lacks" in message:
            path = save_misfit(folder, tensors, f"misfit{rank}")
            answers.append((updater.update_weights_from_disk(path, "auto"), message))
        else:
            for send in updater.load_weights_from_distributed, updater.update_weights_from_tensor:
                answers.append((send(list(tensors.items())), message))
    for (succeeded, text), message in answers:
        assert not succeeded and re.search(message, text), (text, message)
    assert all(map(torch.equal, state_of(runner), before))


@torch.no_grad()
def serve_and_update(rank, folder, says, bounds, loader="", **arguments):
    """`bounds` are for the experts and the logits. `loader` begins the name of SGLang's method."""
    runner, line = start(rank, folder, **arguments)
    assert says in line, line
    assert type(experts_in(runner)[0].quant_method.stock).__name__.startswith(loader)
    count = len(experts_in(runner))
    assert count and line.startswith(f"moe_ep serves {count} of {count} MoE layers; {count} with ")

    known = any(type(x).__name__ in routing._BLOCKS for x in runner.model.modules())
    is_routed = known and runner.dtype == torch.bfloat16 and hooks.read_options().fuse_block
    assert f"it routes {count * is_routed}" in line, line

    def compare(name):
        stock = reference(folder / name)
        for measure, bound in zip((experts_error, logits_error), bounds, strict=True):
            found = measure(runner, stock)
            with dropping_routes():
                control = measure(runner, stock)
            print(f"{measure.__name__} {found:.4f}, control {control:.4f}", flush=True)
            assert found < bound < control, (name, measure.__name__, found, control)

    compare("first")
    addresses, updater = addresses_in(runner), runner.weight_updater
    assert_refuses_misfits(rank, folder, runner)
    update = runner.model._moe_ep_guard.update
    update.familiar.clear()  # As after a start without weights.
    update.spellings.clear()
    succeeded, message = updater.update_weights_from_disk(str(folder / "retrained"), "auto")
    assert succeeded, message
    compare("retrained")
    updater.begin_weight_update()  # As a trainer sends them, a few tensors at a time.
    tensors = load_file(folder / "first/model.safetensors")
    for layer in "layers.0.", "layers.1.":
        sent = [(key, x) for key, x in tensors.items() if layer in key and "attn" not in key]
        succeeded, message = updater.load_weights_from_distributed(sent)
        assert succeeded, message
    assert updater.end_weight_update(run_post_load=False) is None
    compare("first")
    assert addresses_in(runner) == addresses  # Graphs hold them.
    if scales := [(key, x) for key, x in tensors.items() if re.search(r"\.experts\..*scale", key)]:
        updater.begin_weight_update()
        assert updater.load_weights_from_distributed(scales[:1])[0]
        assert "The update lacks the " in updater.end_weight_update(run_post_load=False)


@torch.no_grad()
def update_under_other_names(rank, folder, taken, **arguments):
    runner, _ = start(rank, folder, **arguments)
    updater = runner.weight_updater

    def send(tensors):
        updater.begin_weight_update()
        succeeded, message = updater.load_weights_from_distributed(list(tensors.items()))
        return updater.end_weight_update(run_post_load=False) if succeeded else message

    assert names_that_load(folder, send, lambda: state_of(runner)) == taken


def serve_on_two_hosts(rank, folder, **arguments):
    os.environ["MOE_EP_HOST"] = f"host{rank}"
    serve_and_update(rank, folder, **arguments)


@torch.no_grad()
def refuse_updates(rank, folder, remedy, bound, **arguments):
    runner, _ = start(rank, folder, **arguments)
    succeeded, message = runner.weight_updater.update_weights_from_disk(
        str(folder / "retrained"), "auto"
    )
    assert not succeeded and remedy in message
    assert remedy in runner.weight_updater.load_rejection("begin_weight_update")
    assert experts_error(runner, reference(folder / "first")) < bound
    if not experts_in(runner)[0].w2_weight_scale.numel():
        with pytest.raises(MoEEpConfigError, match="cannot be saved"):
            runner.model.state_dict()


@torch.no_grad()
def scale_as_on_a_gpu(rank, folder, **arguments):
    """There the experts apply `routed_scaling_factor`, and elsewhere the model does."""
    with mock.patch.object(method, "is_cuda", return_value=True):
        runner, _ = start(rank, folder, **arguments)
    stock = reference(folder / "first")
    ours, theirs = (
        [module for module in model.modules() if hasattr(module, "experts")][-1]
        for model in (runner.model, stock)
    )
    torch.manual_seed(0)
    x = torch.randn(40, 256).bfloat16()
    module = sys.modules[type(ours).__module__]
    # Nemotron never applies the factor itself, and on a GPU takes a path that needs one.
    with (
        mock.patch.object(module, "_is_cuda", "nemotron" not in module.__name__),
        mock.patch.object(torch, "mm", lambda a, b, out_dtype=None: a.float() @ b.float()),
    ):
        y = ours(x.clone())
    found = error(y, theirs(x[None].float())[0]).median()
    print(f"block {found:.4f}", flush=True)
    assert found < 1e-2


def refuse(rank, folder, reason, **arguments):
    with pytest.raises(MoEEpConfigError, match=reason):
        start(rank, folder, **arguments)


def refuse_options(rank, folder, options, reason):
    os.environ |= {"MOE_EP_SGLANG": "1", "MOE_EP_SGLANG_OPTIONS": options}
    with pytest.raises(SystemExit) as stop:
        register()
    assert reason in str(stop.value)


@torch.no_grad()
def serve_fused_shared_experts(rank, folder, bound, **arguments):
    runner, _ = start(rank, folder, **arguments)
    assert [experts.top_k for experts in experts_in(runner)] == [3]
    found = logits_error(runner, reference(folder / "first"))
    print(f"block {found:.4f}", flush=True)
    assert found < bound


def quantize_at_the_start(rank, folder, bound):
    os.environ["SGLANG_FP8_IGNORED_LAYERS"] = ",".join(DENSE)  # Theirs need a GPU.
    refuse_updates(rank, folder, "for --quantization fp8", bound, quantization="fp8")


@torch.no_grad()
def count_routes(rank, folder, **arguments):
    runner, _ = start(rank, folder, expert_distribution_recorder_mode="stat", **arguments)
    recorder = get_global_expert_distribution_recorder()
    recorder.start_record()
    logits_error(runner, reference(folder / "first"))
    counts = recorder.dump_record(output_mode="object")["logical_count"]
    tokens = sum(3 + i for i in range(24)) + 24
    assert counts.sum((0, 2)).tolist() == [2 * tokens] * 2


def fail_a_step(rank, folder):
    """A graph's replay only records its errors."""
    runner, _ = start(rank, folder)
    layer = experts_in(runner)[1].quant_method.layer
    with (
        mock.patch.object(layer, "raise_recorded_errors", side_effect=RuntimeError("silent")),
        pytest.raises(RuntimeError, match="silent"),
    ):
        hooks.SchedulerOutputStreamer.stream_output(None, [], False)


# `FusedMoE`'s arguments in other families, and what SGLang's Triton runner computes for them.
FORMULAS = {
    "Gemma": ({"activation": "gelu_tanh"}, lambda g, u: functional.gelu(g, approximate="tanh") * u),
    "Kimi K3": (
        {"activation": "situ", "gemm1_alpha": 4.0, "gemm1_clamp_limit": 25.0},
        lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(),
    ),
    "MiniMax M3": (
        {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "gate_up_interleaved": False},
        lambda g, u: g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid() * (u.clamp(-7, 7) + 1),
    ),
    "Llama 4": ({"apply_router_weight_on_input": True}, lambda g, u: functional.silu(g) * u),
    "DeepSeek-V4": (
        {
            "swiglu_limit": 10,
            "quant_config": Fp8Config(True, weight_block_size=[128, 128], is_fp4_experts=True),
        },
        lambda g, u: functional.silu(g.clamp(max=10)) * u.clamp(-10, 10),
    ),
}


@torch.no_grad()
def compute_each_formula(rank, folder, bound):
    start(rank, folder)
    torch.manual_seed(0)
    x, ids, weights = torch.randn(9, 128).bfloat16(), torch.randint(8, (9, 1)), torch.rand(9, 1)
    for family, (arguments, activation) in FORMULAS.items():
        experts = FusedMoE(
            8, 128, 128, 0, 1, 0, torch.bfloat16, routed_scaling_factor=3, **arguments
        )
        pack = MoEWeightPack(*(torch.randn(8, n, 128).bfloat16() for n in (256, 128)))
        tensors = {"weight": (pack.w13, pack.w2)}
        if "quant_config" in arguments:
            pack = quantize(pack, "mxfp4")
            tensors["weight"] = [codes.view(torch.int8) for codes in (pack.w13, pack.w2)]
            scales = pack.w13_scale, pack.w2_scale
            tensors["weight_scale_inv"] = [each.view(torch.float8_e8m0fnu) for each in scales]
        for suffix, (w13, w2) in tensors.items():
            for shard, matrices in ("w1", w13[:, :128]), ("w3", w13[:, 128:]), ("w2", w2):
                name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                for expert, matrix in enumerate(matrices):
                    experts.weight_loader(getattr(experts, name), matrix, name, shard, expert)
        with mock.patch.object(method, "is_cuda", return_value=True):
            experts.quant_method.build(experts)
        before, after = (weights, 1) if family == "Llama 4" else (1, weights)
        w13, w2 = dequantize(pack).w13[ids[:, 0]], dequantize(pack).w2[ids[:, 0]]
        hidden = activation(*torch.einsum("tnh,th->tn", w13, before * x.float()).chunk(2, 1))
        expected = 3 * after * torch.einsum("thi,ti->th", w2, hidden)
        found = error(experts(x, StandardTopKOutput(weights, ids.int(), None)), expected).max()
        print(f"block {found:.4f}", flush=True)
        assert found < bound, family


def ask_for_determinism(rank, folder):
    with (
        mock.patch("sglang.srt.batch_invariant_ops.enable_batch_invariant_mode"),  # Needs a GPU.
        mock.patch.object(method, "build_layer", wraps=method.build_layer) as build,
    ):
        start(rank, folder, enable_deterministic_inference=True, attention_backend="triton")
    assert [call.args[-1]["batch_invariant"] for call in build.call_args_list] == [True, True]


def serve_nvfp4_as_on_blackwell(rank, folder, **arguments):
    """There SGLang takes another scheme, which would load the up rows first."""
    with (
        mock.patch.object(CompressedTensorsConfig, "_check_scheme_supported", return_value=True),
        mock.patch.object(CompressedTensorsW4A4Nvfp4MoE, "requires_blackwell", False),
    ):
        serve_and_update(rank, folder, **arguments)


def refuse_other_uses(rank, folder):
    start(rank, folder, moe_a2a_backend="deepep")
    uses = {"reduce_results": "sums it over the ranks", "no_combine": "sums the experts' results"}
    for argument, reason in uses.items():
        with pytest.raises(MoEEpConfigError, match=reason):
            FusedMoE(8, 128, 128, 0, 1, 0, torch.bfloat16, **{argument: True})


@torch.no_grad()
def switch_graphs(rank, folder):
    """As speculative decoding does. DeepEP would clean its buffer between the two."""
    runner, _ = start(rank, folder, moe_a2a_backend="deepep")
    for extends in True, False:
        DeepEPCudaGraphRunnerAdapter().capture(is_extend_in_batch=extends)
    assert experts_error(runner, reference(folder / "first")) < 2e-2
