"""A loaded block's arguments, formats, refusals, and its place in torch."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from manual import examples
from moe_ep import (
    BootstrapConfig,
    MoEEpConfigError,
    MoEEpRoutingError,
    MoEEpTransportError,
    MoEWeightPack,
    load_block,
    run_ranks,
)
from saved_blocks import EXPERTS, HIDDEN, TOP_K, assert_close, own_result, save_block, tokens
from saved_models import save_model

PREFIX = "model.layers.3.mlp."


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its shared expert has a gate, and its weights are not renormalised."""
    folder = tmp_path_factory.mktemp("qwen")
    return folder, *save_block("qwen2_moe", folder)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    return folder, *save_block("deepseek_v3", folder)


def load(saved, device="cpu", bootstrap=None, **options):
    return load_block(*saved[:2], bootstrap, max_tokens_per_rank=32, device=device, **options)


def edited(saved, folder, settings=(), tensors=()):
    """A copy with other settings and tensors. `...` removes one."""
    shutil.copytree(saved[0], folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | dict(settings)
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))
    stored = load_file(saved[0] / "model.safetensors")
    stored |= {PREFIX + name: tensor for name, tensor in dict(tensors).items()}
    save_file({k: t for k, t in stored.items() if t is not ...}, folder / "model.safetensors")
    return folder, *saved[1:]


def test_any_leading_shape(qwen, device):
    block, x = load(qwen, device), tokens(2, 3, 4).to(device)
    expected = own_result(qwen[2], x.view(1, -1, HIDDEN)).view(x.shape)
    assert_close(block(x), expected)
    assert_close(block(x[1, 2, 3]), expected[1, 2, 3])
    assert_close(block(x.transpose(0, 2)), expected.transpose(0, 2))
    assert block(x[:, :0]).shape == (2, 0, 4, HIDDEN)
    block.check()


def test_routing_is_returned_and_taken(qwen, device):
    block, own, x = load(qwen, device), qwen[2], tokens(2, 9).to(device)
    y, ids, weights = block(x, return_routing=True)
    _, own_weights, own_ids = own.gate(x.float().cpu())
    assert ids.shape == weights.shape == (2, 9, TOP_K)
    assert ids.flatten(0, 1).tolist() == own_ids.tolist()
    torch.testing.assert_close(weights.flatten(0, 1).cpu(), own_weights, rtol=1e-4, atol=1e-7)
    assert torch.equal(block(x, topk_ids=ids.long()), y)
    assert torch.equal(block(x, topk_ids=ids, topk_weights=weights), y)

    # Another router's logits take the place of the block's, and the shared gate stays its own.
    logits = torch.randn(2, 9, EXPERTS, generator=torch.Generator().manual_seed(2))
    weights, ids = logits.softmax(2).topk(TOP_K)
    routes = None, weights.flatten(0, 1), ids.flatten(0, 1)
    with own.gate.register_forward_hook(lambda *_: routes):
        expected = own_result(own, x)
    logits, ids, weights = (each.to(device) for each in (logits, ids, weights))
    assert_close(block(x, logits=logits), expected)
    assert_close(block(x, logits=logits, topk_ids=ids), expected)
    assert_close(block(x, topk_ids=ids, topk_weights=weights), expected)


@pytest.mark.parametrize(("options", "slots"), [({}, 3), ({"combine_dtype": "fp8"}, 0)])
def test_the_shared_expert_runs_in_either_launch_and_can_be_updated(qwen, device, options, slots):
    block = load_block(*qwen[:2], max_tokens_per_rank=300, device=device, **options)
    assert block.experts.describe()["shared_slots"] == slots
    assert (block.shared_experts is None) == (slots > 0)
    own = copy.deepcopy(qwen[2])
    shared = own.shared_expert
    shared.down_proj.weight.neg_()
    w13 = torch.cat([shared.gate_proj.weight, shared.up_proj.weight])
    block.update_shared_expert(
        MoEWeightPack(w13[None].to(device), shared.down_proj.weight[None].to(device))
    )
    for x in tokens(1, 2), tokens(1, 40), tokens(1, 300):
        assert_close(block(x.to(device)), own_result(own, x), 1e-2 if slots else 7e-2)
    restored = load_block(*qwen[:2], max_tokens_per_rank=300, device=device, **options)
    torch.nn.Sequential(restored).load_state_dict(torch.nn.Sequential(block).state_dict())
    assert torch.equal(restored(x.to(device)), block(x.to(device)))
    with pytest.raises(MoEEpRoutingError):
        block(x.to(device), topk_ids=torch.full((1, 300, TOP_K), EXPERTS, device=device))
        block.check()


def test_a_state_is_refused_beside_another_router(qwen, tmp_path):
    other = edited(qwen, tmp_path, tensors={"gate.weight": -qwen[2].gate.weight.bfloat16()})
    with pytest.raises(MoEEpConfigError, match="another router"):
        load(other).load_state_dict(load(qwen).state_dict())


def test_nan_stays_in_its_token(deepseek, device):
    block, x = load(deepseek, device, batch_invariant=True), tokens(1, 12)[0].to(device)
    logits = x[:, :EXPERTS].float()
    before = block(x), block(x, logits=logits)
    logits[4, 9] = torch.nan
    with_logits = block(x, logits=logits)
    x[4, 0] = torch.nan
    others = torch.arange(12) != 4
    for y, clean in zip((block(x), with_logits), before, strict=True):
        assert y[4].isnan().all() and torch.equal(y[others], clean[others])
    block.check()


def test_fp16_tokens(deepseek, device):
    block = load_block(*deepseek[:2], device=device, max_tokens_per_rank=8)
    x = torch.randn(2, 4, block.hidden_size, device=device).half()
    y = block(x)
    assert y.dtype == torch.float16 and y.any() and torch.equal(y, block(x.bfloat16()).half())


@pytest.mark.parametrize("part", ["experts", "shared_experts"])
def test_routed_and_shared_experts_differ_in_format(deepseek, tmp_path, device, part):
    quantised, values = {}, {}
    for name, tensor in load_file(deepseek[0] / "model.safetensors").items():
        if (name := name.removeprefix(PREFIX)).startswith(part):
            codes = (tensor * 256).to(torch.float8_e4m3fn)
            quantised |= {name: codes, f"{name}_scale_inv": torch.full((1, 1), 1 / 256)}
            values[name] = codes.float() / 256
    own = deepseek[2]
    if part == "experts":
        gate, up, down = (
            torch.stack([values[f"experts.{e}.{matrix}_proj.weight"] for e in range(EXPERTS)])
            for matrix in ("gate", "up", "down")
        )
        values = {"experts.gate_up_proj": torch.cat([gate, up], 1), "experts.down_proj": down}
    x = tokens(1, 24)
    expected = torch.func.functional_call(own, values, x.float())
    block = load(edited(deepseek, tmp_path, tensors=quantised), device)
    for name, layer in block.named_children():
        assert layer.describe()["weight_format"] == ("fp8_block" if name == part else "bf16")
    assert_close(block(x.to(device)), expected, 7e-2)


def test_casts_autocast_and_the_compiler_change_no_bit(qwen):
    block, x = load(qwen), tokens(2, 5)
    y = block(x)
    with torch.autocast("cpu"):
        assert torch.equal(block.half()(x), y)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x), y)
    with pytest.raises(NotImplementedError, match="inference only"):
        block(x.requires_grad_()).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 16, 30, 70])
def test_a_graph_captures_the_block(qwen, count):
    block = load_block(*qwen[:2], max_tokens_per_rank=70, device="cuda")
    static, *others = tokens(20, 1, count).cuda()
    block.warmup()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = block(static)
    results = []
    for x in others:  # A layer that began too early would have the routes of the last.
        static.copy_(x)
        graph.replay()
        results.append(y.clone())
    block.check()
    x = torch.cat(others, 1)
    assert_close(torch.cat(results, 1), own_result(qwen[2], x))


def test_bad_input_is_refused_and_the_block_goes_on(qwen):
    block, x = load(qwen), tokens(1, 4)
    block.warmup()
    assert not block.experts.expert_load().any()
    ids, weights = torch.zeros(1, 4, TOP_K, dtype=torch.int64), torch.ones(1, 4, TOP_K)
    for arguments, message in [
        ({"x": x.float()}, r"x is torch.float32 \[1, 4, 64\] on cpu; .* torch.bfloat16"),
        ({"x": x[..., :32]}, r"x is torch.bfloat16 \[1, 4, 32\] on cpu; .* \[1, 4, 64\]"),
        ({"x": [1.0]}, "x is a list"),
        ({"x": x.to("meta")}, "on meta; .* on cpu"),
        ({"x": tokens(1, 33)}, "33 tokens, but max_tokens_per_rank is 32"),
        ({"logits": torch.zeros(4, EXPERTS)}, r"logits is torch.float32 \[4, 16\]"),
        ({"topk_ids": weights}, "topk_ids is torch.float32"),
        ({"topk_weights": weights}, "topk_weights is given without topk_ids"),
        ({"topk_ids": ids, "topk_weights": weights[..., :1]}, "topk_weights is torch.float32"),
    ]:
        with pytest.raises(MoEEpConfigError, match=message):
            block(**{"x": x} | arguments)
    assert_close(block(x), own_result(qwen[2], x))
    block.destroy()
    with pytest.raises(MoEEpConfigError, match="destroyed"):
        block(x)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"model_type": "step3_text"}, {}, "the router of model_type 'step3_text' is not known"),
        ({"model_type": "kimi_k3"}, {}, "'kimi_k3' has a latent block"),
        ({"scoring_func": "softmax"}, {}, "sets scoring_func to 'softmax'"),
        ({"topk_method": "greedy"}, {}, "sets topk_method to 'greedy'"),
        ({"router_temperature": 2}, {}, r"ignore_keys=\['router_temperature'\]"),
        ({"routed_scaling_factor": ...}, {}, "has no routed_scaling_factor"),
        ({"norm_topk_prob": "yes"}, {}, "sets norm_topk_prob to 'yes'. Set it to .* true or false"),
        ({"n_group": 5}, {}, "num_groups is 5, which does not divide"),
        ({"n_shared_experts": 0}, {}, "shared_experts.down_proj.weight is in the MoE block"),
        ({}, {"gate.scale": torch.ones(1)}, "gate.scale is in the MoE block"),
        ({}, {"gate.e_score_correction_bias": ...}, "e_score_correction_bias is missing"),
        ({}, {"gate.weight": torch.ones(4, HIDDEN)}, r"gate.weight is F32 \[4, 64\]"),
        ({}, {"gate.weight": torch.full((EXPERTS, HIDDEN), torch.inf)}, "weight is not finite"),
        ({}, {"shared_experts.norm": torch.ones(1)}, "meaning of .*shared_experts.norm is unknown"),
        (
            {},
            {f"shared_experts.{name}_proj.weight": ... for name in ("gate", "up", "down")},
            r"shared_experts.\* is missing",
        ),
    ],
)
def test_what_is_not_known_is_refused(deepseek, tmp_path, settings, tensors, message):
    with pytest.raises(MoEEpConfigError, match=message):
        load(edited(deepseek, tmp_path, settings, tensors))


def test_settings_that_change_nothing(deepseek, tmp_path):
    restated = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "router_aux_loss_coef": 0.1}
    saved = edited(deepseek, tmp_path, restated | {"model_type": "kimi_k2", "router_note": "new"})
    x = tokens(1, 9)
    assert_close(load(saved, ignore_keys=["router_note"])(x), own_result(saved[2], x))


def test_a_prediction_layer(deepseek, tmp_path):
    folder, layer, own = edited(deepseek, tmp_path, {"num_hidden_layers": 3})
    x = tokens(1, 9)
    assert_close(load((folder, layer - 3), mtp=True)(x), own_result(own, x))


def test_bad_arguments(qwen):
    with pytest.raises(MoEEpConfigError, match="did you mean 'timeout_s'"):
        load(qwen, timeout=3)
    with pytest.raises(MoEEpConfigError, match="device is 'meta'"):
        load(qwen, "meta")
    with pytest.raises(MoEEpConfigError, match="top_k is 0"):
        load(qwen, top_k=0)
    with pytest.raises(MoEEpConfigError, match="max_tokens_per_rank is"):
        load_block(*qwen[:2], BootstrapConfig(1, 0), max_tokens_per_rank=2**40, device="cpu")


def test_a_rank_that_cannot_load_tells_the_others(qwen):
    def rank(bootstrap):
        with pytest.raises((MoEEpConfigError, MoEEpTransportError), match="layer 9 does not exist"):
            load((qwen[0], 9 if bootstrap.rank else qwen[1]), bootstrap=bootstrap)

    run_ranks(rank, 2)


def test_the_example_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (example,), names = examples("checkpoints.md", "A whole block"), {}
    stock = save_model("deepseek_v3", "deepseek-ai/DeepSeek-V3", settings={"num_hidden_layers": 4})
    torch.manual_seed(0)
    exec(example, names)
    stock.set_experts_implementation("eager")
    with torch.no_grad():
        assert_close(names["y"], own_result(stock.float().model.layers[3].mlp, names["x"]))
