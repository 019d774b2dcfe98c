"""load_experts against what transformers holds in memory, and against damaged checkpoints."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from moe_ep import (
    AutoMegaMoeConfig,
    FleetParams,
    MegaConfig,
    MoEEpConfigError,
    MoEEpLayer,
    MoEEpTensors,
    load_experts,
    run_ranks,
)
from saved_models import (
    EXPERTS,
    HIDDEN,
    MOE_LAYER,
    WIDTH,
    expert_tensors,
    save_model,
    write_checkpoint,
)

BLOCK = "model.layers.0.mlp."
INDEX = "model.safetensors.index.json"


def stacked(tensors, matrices, suffix="", experts=range(EXPERTS)):
    return torch.stack(
        [
            torch.cat([tensors[f"{BLOCK}experts.{e}.{m}_proj.weight{suffix}"] for m in matrices])
            for e in experts
        ]
    )


def same(actual, expected):
    return actual.dtype == expected.dtype and torch.equal(actual.cpu().float(), expected.float())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"save_original_format": False}),
        ("qwen3_moe", {"dtype": torch.float16}),
        ("mixtral", {"max_shard_size": "200KB"}),
        ("mixtral", {"dtype": torch.float32}),
        ("deepseek_v3", {"max_shard_size": "200KB"}),
        ("granitemoe", {}),
        ("llama4_text", {}),
    ],
)
def test_each_rank_gets_the_models_own_experts(tmp_path, family, options):
    model = save_model(family, tmp_path, **options)
    (experts,) = (
        module
        for name, module in model.model.layers[MOE_LAYER].named_modules()
        if name.endswith(".experts")
    )
    w13, w2 = experts.gate_up_proj.data, experts.down_proj.data
    if family == "llama4_text":
        w13, w2 = w13.mT, w2.mT
    if w13.dtype == torch.float16:
        w13, w2 = w13.float(), w2.float()
    for rank in range(4):
        pack = load_experts(tmp_path, layer=MOE_LAYER, rank=rank, world_size=4)
        assert pack.w13_scale is None
        assert same(pack.w13, w13.chunk(4)[rank])
        assert same(pack.w2, w2.chunk(4)[rank])
    for rank in range(3):
        pack = load_experts(tmp_path, layer=MOE_LAYER, rank=rank, world_size=3)
        assert same(pack.w2, w2.tensor_split(3)[rank])
    assert load_experts(tmp_path, layer=MOE_LAYER, rank=63, world_size=64).expert_ids == (-1,)


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_block_fp8_comes_as_shipped(tmp_path, device, scale_dtype):
    tensors = {
        name: tensor.to(scale_dtype) if name.endswith("_inv") else tensor
        for name, tensor in expert_tensors(fp8=True).items()
    }
    write_checkpoint(tmp_path, tensors, shards=5)
    pack = load_experts(tmp_path, layer=0, rank=1, world_size=2, device=device)
    own = range(4, 8)
    assert pack.w13.device.type == pack.w2_scale.device.type == device
    assert same(pack.w13, stacked(tensors, ["gate", "up"], "", own))
    assert same(pack.w2, stacked(tensors, ["down"], "", own))
    assert same(pack.w13_scale, stacked(tensors, ["gate", "up"], "_scale_inv", own).float())
    assert same(pack.w2_scale, stacked(tensors, ["down"], "_scale_inv", own).float())


@pytest.mark.parametrize("scale_rows", [3, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_block_fp8_keeps_its_blocking(tmp_path, scale_rows, transposed):
    torch.manual_seed(0)
    tensors = {
        "gate_up_proj": torch.randn(EXPERTS, 320, 640).to(torch.float8_e4m3fn),
        "down_proj": torch.randn(EXPERTS, 640, 160).to(torch.float8_e4m3fn),
        "gate_up_proj_scale_inv": torch.rand(EXPERTS, scale_rows, 5),
        "down_proj_scale_inv": torch.rand(EXPERTS, 5, 2),
    }
    stored = {name: t.mT.contiguous() if transposed else t for name, t in tensors.items()}
    write_checkpoint(tmp_path, {f"{BLOCK}experts.{name}": t for name, t in stored.items()})
    pack = load_experts(tmp_path, layer=0, rank=3, world_size=4)
    loaded = (pack.w13, pack.w2, pack.w13_scale, pack.w2_scale)
    assert all(same(got, want[6:]) for got, want in zip(loaded, tensors.values(), strict=True))


def test_stacked_scales_that_fit_both_blockings_are_refused(tmp_path):
    tensors = expert_tensors(fp8=True)
    fused = {
        f"{BLOCK}experts.{'_'.join(matrices)}_proj{suffix}": stacked(tensors, matrices, suffix)
        for matrices in (["gate", "up"], ["down"])
        for suffix in ("", "_scale_inv")
    }
    with pytest.raises(MoEEpConfigError, match="at intermediate size 96"):
        load_experts(write_checkpoint(tmp_path, fused), layer=0)


def test_only_routed_experts_of_that_layer_are_taken(tmp_path):
    tensors = expert_tensors()
    others = {
        name.replace(old, new): tensor + 1
        for old, new in [
            ("layers.0", "layers.10"),
            ("model.", "mtp."),
            (".exp", ".shared_exp"),
            ("model.", "talker.model."),
            ("model.", "vision_model."),
        ]
        for name, tensor in tensors.items()
    }
    others[f"{BLOCK}experts.e_score_correction_bias"] = torch.zeros(EXPERTS)
    write_checkpoint(tmp_path, others | tensors)
    assert same(load_experts(tmp_path, layer=0).w2, stacked(tensors, ["down"]))


def test_a_rank_needs_only_its_own_shards(tmp_path):
    tensors = expert_tensors()
    write_checkpoint(tmp_path, tensors, shards=4)
    for other in (0, 1, 3):
        (tmp_path / f"part-{other}.safetensors").unlink()
    pack = load_experts(tmp_path, layer=0, rank=2, world_size=4)
    assert same(pack.w2, stacked(tensors, ["down"], experts=[4, 5]))
    with pytest.raises(MoEEpConfigError, match=r"part-1\.safetensors is missing"):
        load_experts(tmp_path, layer=0, rank=1, world_size=4)


@pytest.mark.parametrize("shards", [1, 4])
def test_hub_download_takes_only_what_the_rank_needs(tmp_path, shards):
    """The real hub client, against a server on loopback, and then offline from its cache."""
    tensors = expert_tensors(fp8=shards > 1)  # Scales make it look for files that are not there.
    folder = write_checkpoint(tmp_path / "served", tensors, shards=shards)
    downloaded = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            self.send_response(200 if file.is_file() else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(file.stat().st_size if file.is_file() else 0))
            self.send_header(*(("ETag", file.name) if file.is_file() else not_found))
            self.end_headers()
            if self.command == "GET" and file.is_file():
                downloaded.append(file.name)
                self.wfile.write(file.read_bytes())

        def do_GET(self):
            self.do_HEAD()

    not_found = ("X-Error-Code", "EntryNotFound")
    script = """
import huggingface_hub.constants, moe_ep
for huggingface_hub.constants.HF_HUB_OFFLINE in (False, True):
    print(moe_ep.load_experts("org/model", layer=0, rank=2, world_size=4).w2.double().sum().item())
try:
    moe_ep.load_experts("org/other", layer=0)
except moe_ep.MoEEpConfigError as error:
    print(error)
"""
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env.update(
            HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
            HF_HOME=str(tmp_path / "home"),
            HF_HUB_CACHE=str(tmp_path / "cache"),
            HF_HUB_DISABLE_TELEMETRY="1",
            no_proxy="127.0.0.1",
        )
        command = [sys.executable, "-c", script]
        result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        server.shutdown()
    assert result.returncode == 0, result.stderr
    online, offline, refusal = result.stdout.splitlines()
    expected = stacked(tensors, ["down"], experts=[4, 5]).double().sum().item()
    assert float(online) == float(offline) == pytest.approx(expected)
    assert "org/other: it is not a folder" in refusal
    needed = ["model.safetensors"] if shards == 1 else [INDEX, "part-2.safetensors"]
    assert downloaded == ["config.json", *needed]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(tmp_path, encoding):
    tensors = expert_tensors()
    write_checkpoint(tmp_path, tensors, shards=2)
    for file in (tmp_path / "config.json", tmp_path / INDEX):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert same(load_experts(tmp_path, layer=0).w2, stacked(tensors, ["down"]))


@pytest.mark.parametrize("file", ["config.json", INDEX, "part-1.safetensors"])
@pytest.mark.parametrize("kept", [None, 0, 5, 100, -1])
def test_a_missing_or_truncated_file_is_named_and_the_next_call_works(tmp_path, file, kept):
    tensors = expert_tensors()
    write_checkpoint(tmp_path, tensors, shards=2)
    whole = (tmp_path / file).read_bytes()
    (tmp_path / file).unlink()
    if kept is not None:
        (tmp_path / file).write_bytes(whole[:kept])
    with pytest.raises(MoEEpConfigError, match=file):
        load_experts(tmp_path, layer=0)
    (tmp_path / file).write_bytes(whole)
    assert same(load_experts(tmp_path, layer=0).w2, stacked(tensors, ["down"]))


@pytest.mark.parametrize(
    ("file", "message"),
    [("../part-0.safetensors", "no file of it"), ("part-1.safetensors", "which lacks it")],
)
def test_an_index_that_points_elsewhere(tmp_path, file, message):
    write_checkpoint(tmp_path, expert_tensors(), shards=2)
    index = json.loads((tmp_path / INDEX).read_text())
    index["weight_map"][f"{BLOCK}experts.0.up_proj.weight"] = file
    (tmp_path / INDEX).write_text(json.dumps(index))
    with pytest.raises(MoEEpConfigError, match=message):
        load_experts(tmp_path, layer=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer": 0}, "layer 0 is dense. Choose an MoE layer: 1"),
        ({"layer": 7}, "layer 7 does not exist"),
        ({"layer": -1}, "layer is -1"),
        ({"layer": 1, "rank": 2, "world_size": 2}, "rank is 2"),
        ({"layer": 1, "device": "gpu"}, "device is 'gpu'"),
        ({"layer": 1, "experts": [0, 8]}, "experts holds 8. Give ids from 0 to 7"),
        ({"layer": 1, "experts": [-2]}, "experts holds -2"),
        ({"layer": 1, "experts": torch.ones(8, dtype=torch.bool)}, "experts holds True"),
        ({"layer": 1, "experts": [[0, 1]]}, r"experts holds \[0, 1\]"),
        ({"layer": 1, "w13_order": "interleaved"}, "no tensor holds both"),
        ({"layer": 1, "w13_order": "gate"}, "w13_order is 'gate'"),
        ({"layer": 1, "ignore_keys": "fmt"}, "Give a list of keys"),
        ({"layer": 0, "mtp": True}, "no multi-token prediction experts"),
        ({"layer": 1, "experts": 4}, "experts is 4"),
        ({"layer": 1, "experts": []}, "experts is empty"),
        ({"layer": 1, "experts": [0], "world_size": 2}, "either experts, or rank"),
    ],
)
def test_bad_arguments(tmp_path, arguments, message):
    save_model("deepseek_v3", tmp_path)
    with pytest.raises(MoEEpConfigError, match=message):
        load_experts(tmp_path, **arguments)


def fused_experts(value):
    shapes = {"gate_up_proj": (EXPERTS, 2 * WIDTH, HIDDEN), "down_proj": (EXPERTS, HIDDEN, WIDTH)}
    return {f"layers.0.experts.{name}": torch.full(shape, value) for name, shape in shapes.items()}


@pytest.mark.parametrize(("shards", "ending"), [(1, "safetensors"), (2, "safetensors.index.json")])
def test_the_config_can_name_the_weights(tmp_path, shards, ending):
    write_checkpoint(tmp_path, fused_experts(2.0), shards)
    (tmp_path / f"model.{ending}").rename(tmp_path / f"tuned.{ending}")
    write_checkpoint(tmp_path, fused_experts(1.0), transformers_weights=f"tuned.{ending}")
    assert load_experts(tmp_path, 0).w2.unique().tolist() == [2]
    (tmp_path / f"tuned.{ending}").unlink()
    with pytest.raises(MoEEpConfigError, match=f"tuned.{ending} is missing"):
        load_experts(tmp_path, 0)


@pytest.mark.parametrize("name", ["adapter_model.bin", "../model.safetensors", "", 3])
def test_weights_that_the_config_cannot_name(tmp_path, name):
    write_checkpoint(tmp_path, fused_experts(1.0), transformers_weights=name)
    with pytest.raises(MoEEpConfigError, match=f"transformers_weights to {name!r}"):
        load_experts(tmp_path, 0)


def test_a_path_that_is_no_folder(tmp_path):
    with pytest.raises(MoEEpConfigError, match="no such folder"):
        load_experts(str(tmp_path / "absent"), layer=0)
    write_checkpoint(tmp_path, expert_tensors())
    with pytest.raises(MoEEpConfigError, match="Give the folder"):
        load_experts(tmp_path / "model.safetensors", layer=0)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("3.up_proj.weight", None, r"3\.up_proj\.weight is missing"),
        ("3.up_proj.weight_scale_inv", None, "weight_scale_inv is missing"),
        (
            "3.up_proj.weight",
            torch.zeros(HIDDEN, WIDTH).to(torch.float8_e4m3fn),
            r"is \[160, 96\].*\[96, 160\]",
        ),
        ("3.up_proj.weight", torch.zeros(WIDTH, HIDDEN), "mixes formats.*is F32.*F8_E4M3"),
        ("3.down_proj.weight_scale_inv", torch.ones(1, 1), r"is \[1, 1\].*\[2, 1\]"),
        ("8.up_proj.weight", torch.zeros(WIDTH, HIDDEN), "says 8 experts.*has 9"),
        ("3.up_proj.lora_A", torch.zeros(1), "lora_A is unknown"),
        ("3.up_proj.bias", torch.zeros(WIDTH), r"0\.gate_proj\.bias is missing"),
        ("0.up_proj.weight_packed", torch.zeros(1), "weight_packed is unknown"),
        ("0.up_proj.qweight", torch.zeros(1), "qweight is unknown"),
        ("0.up_proj.qzeros", torch.zeros(1), "qzeros holds the zero points, which fp8_block"),
        ("0.up_proj.weight_zero_point", torch.zeros(1), "holds the zero points"),
        ("0.up_proj.weight_g_idx", torch.zeros(1), "holds the group index"),
        ("0.down_proj.weight_scale_2", torch.ones(()), "fp8_block weights do not have"),
        ("0.down_proj.weight_scale_inv", torch.ones(3, 3), r"\[3, 3\]\) should be \[2, 1\] or"),
        ("0.down_proj.weight", torch.zeros(96, 96).to(torch.float8_e4m3fn), "do not fit"),
        ("5.up_proj.weight_scale_inv", torch.full((1, 2), torch.inf), r"5\.up_proj.* holds inf"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, name, tensor, message):
    tensors = expert_tensors(fp8=True) | {f"{BLOCK}experts.{name}": tensor}
    write_checkpoint(tmp_path, {name: t for name, t in tensors.items() if t is not None})
    with pytest.raises(MoEEpConfigError, match=message):
        load_experts(tmp_path, layer=0)


@pytest.mark.parametrize(
    ("without", "settings", "message"),
    [
        ("_scale_inv", {}, "F8_E4M3 with no scales"),
        ("up_proj", {}, r"0\.up_proj\.weight is missing"),
        ("experts.7", {}, "says 8 experts.*has 7"),
        ("experts", {}, "no layer has routed experts"),
        ("nothing", {"quantization_config": {"weight_block_size": [64, 64]}}, r"is \[64, 64\]"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(tmp_path, without, settings, message):
    tensors = {name: t for name, t in expert_tensors(fp8=True).items() if without not in name}
    write_checkpoint(tmp_path, tensors | {"lm_head.weight": torch.zeros(1)}, **settings)
    with pytest.raises(MoEEpConfigError, match=message):
        load_experts(tmp_path, layer=0)


@pytest.mark.parametrize("kind", [list, torch.tensor, iter])
def test_any_list_of_experts(tmp_path, kind):
    tensors = expert_tensors(fp8=True)
    pack = load_experts(write_checkpoint(tmp_path, tensors), 0, experts=kind([-1, 6, 1, 6]))
    assert (pack.expert_ids, pack.w13_order) == ((-1, 6, 1, 6), "gate_up")
    assert same(pack.w13[1:], stacked(tensors, ["gate", "up"], "", [6, 1, 6]))
    assert same(pack.w2_scale[1:], stacked(tensors, ["down"], "_scale_inv", [6, 1, 6]))
    assert not pack.w2[0].float().any()
    assert load_experts(tmp_path, 0, rank=1, world_size=4).expert_ids == (2, 3)


def test_a_row_of_a_placement_can_be_loaded(tmp_path, device):
    write_checkpoint(tmp_path, expert_tensors(fp8=True))
    torch.manual_seed(0)
    weights, ids = torch.rand(16, EXPERTS, device=device).topk(2)
    tokens = MoEEpTensors(torch.randn(16, HIDDEN, device=device).bfloat16(), ids, weights)

    def rank(bootstrap):
        pack = load_experts(tmp_path, 0, bootstrap.rank, 2, device)
        kernel = AutoMegaMoeConfig(WIDTH, 2, spare_slots=1, batch_invariant=True)
        layer = MoEEpLayer(
            bootstrap, FleetParams(EXPERTS, 16, HIDDEN), pack, backend=MegaConfig(kernel)
        )
        before = layer(tokens)
        layer.set_placement([[7, -1, 0, 5, 2], [6, 4, 3, 1, 7]])
        own = layer.placement[bootstrap.rank]
        layer.update_weights(load_experts(tmp_path, 0, device=device, experts=own))
        after = layer(tokens)
        layer.check()
        layer.destroy()
        return before, after

    for before, after in run_ranks(rank, 2, device):
        assert before.any() and torch.equal(before, after)


@pytest.mark.parametrize(
    ("head", "layer"),
    [("mtp.layers.0.", 0), ("mtp.0.", 0), ("model.mtp.layers.1.", 1), ("model.layers.61.", 0)],
)
def test_multi_token_prediction_layers(tmp_path, head, layer):
    """As Qwen3.5, DeepSeek-V4, Nemotron and DeepSeek-V3 number them."""
    tensors = expert_tensors()
    others = {name.replace("model.layers.0.", head): t + 1 for name, t in tensors.items()}
    write_checkpoint(tmp_path, tensors | others, num_hidden_layers=61)
    assert same(load_experts(tmp_path, layer, mtp=True).w2, stacked(tensors, ["down"]) + 1)
    assert same(load_experts(tmp_path, 0).w2, stacked(tensors, ["down"]))
    with pytest.raises(MoEEpConfigError, match=f"layer 5 has no MTP experts.*: {layer}"):
        load_experts(tmp_path, 5, mtp=True)


@pytest.mark.parametrize("left_out", ["gate_proj", "experts.0.", "experts.[4-7]"])
@pytest.mark.parametrize("codes", ["weight", "weight_packed"])
def test_mixed_formats_are_named_as_such(tmp_path, left_out, codes):
    tensors = {n: t for n, t in expert_tensors().items() if re.search(left_out, n)} | {
        re.sub("weight$", codes, name): tensor
        for name, tensor in expert_tensors(fp8=True).items()
        if not re.search(left_out, name)
    }
    write_checkpoint(tmp_path, tensors)
    for experts in ([0, 1, 2, 3, 4], [4, 0], [0] if "0" in left_out else [4]):
        with pytest.raises(MoEEpConfigError, match="the layer mixes formats") as refusal:
            load_experts(tmp_path, 0, experts=experts)
        assert "ownload" not in str(refusal.value)


def test_stacked_matrices_of_step_3(tmp_path):
    tensors = expert_tensors(fp8=True)
    stacks = {
        f"model.layers.0.moe.{matrix}_proj.weight{suffix}": stacked(tensors, [matrix], suffix)
        for matrix in ("gate", "up", "down")
        for suffix in ("", "_scale_inv")
    }
    pack = load_experts(write_checkpoint(tmp_path, stacks, model_type="step3_text"), 0, 1, 2)
    assert same(pack.w13, stacked(tensors, ["gate", "up"], "", range(4, 8)))
    assert same(pack.w2_scale, stacked(tensors, ["down"], "_scale_inv", range(4, 8)))


def test_the_launchers_choice_of_gpu_is_followed(tmp_path, monkeypatch):
    """test_default_gpu.py has the choice itself. The meta device stands in for its result."""
    choices = {"cuda": torch.device("meta")}
    monkeypatch.setattr("moe_ep.checkpoint.experts.resolve_device", choices.get)
    pack = load_experts(write_checkpoint(tmp_path, expert_tensors(fp8=True)), 0, device="cuda")
    assert pack.w13.is_meta and pack.w2_scale.is_meta
