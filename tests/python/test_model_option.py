"""`--model` in every command, and plans for whole models."""

import json
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors import safe_open

from moe_ep import BootstrapConfig, MegaConfig, MoEEpLayer, load_experts, load_model_config
from moe_ep.cli import bench as bench_command
from moe_ep.cli import main
from moe_ep.planning.models import MODELS
from moe_ep.workload.shapes import Shape
from saved_models import EXPERTS, HIDDEN, WIDTH, expert_tensors, save_model, write_checkpoint

TUNE = "tune --device cpu --max-tokens 4 --max-candidates 1 --warmup-iters 0 --timed-iters 1"
BENCH = "bench --device cpu --tokens 2 --no-peers --seconds 0.001"


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_EP_KNOB_CACHE", str(tmp_path / "knobs.json"))
    monkeypatch.setattr(bench_command, "_measure_ceilings", lambda *_: None)

    def call(words, *more, status=0):
        capsys.readouterr()
        found = main([*words.split(), *map(str, more)])
        output, error = capsys.readouterr()
        assert found == status, output + error
        return error if status == 2 else json.loads(output) if "plan --json" in words else output

    return call


def quantized(name, layer=0, hidden=HIDDEN, width=WIDTH):
    """One layer's experts, as modelopt and compressed-tensors store them."""
    tensors = {}
    for key in expert_tensors():
        stem = key.replace("layers.0", f"layers.{layer}")
        rows, columns = (hidden, width) if "down" in key else (width, hidden)
        if name == "nvfp4":
            tensors[stem] = torch.randint(256, (rows, columns // 2)).to(torch.uint8)
            tensors[stem + "_scale"] = torch.ones(rows, columns // 16).to(torch.float8_e4m3fn)
            tensors[stem + "_scale_2"] = torch.tensor(0.02)
        elif name == "bf16":
            tensors[stem] = torch.randn(rows, columns).bfloat16() / 12
        else:
            tensors[stem + "_packed"] = torch.randint(2**31, (rows, columns // 8)).int()
            tensors[stem + "_scale"] = torch.full((rows, columns // name), 0.02).bfloat16()
    return tensors


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves tmp_path/"model" as "some/model", and lists the files that were fetched."""
    fetched, folder = [], tmp_path / "model"

    def download(_, file, revision):
        fetched.append(file)
        if not (folder / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return folder / file

    def metadata(_, revision):
        file = safe_open(folder / "model.safetensors", "pt")
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        tensors = {
            name: SimpleNamespace(dtype=each.get_dtype(), shape=each.get_shape())
            for name, each in slices.items()
        }
        return SimpleNamespace(files_metadata={"": SimpleNamespace(tensors=tensors)})

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", metadata)
    return fetched


@pytest.mark.parametrize("kind", ["name", "file", "folder", "hub"])
def test_every_command_takes_every_kind_of_model(command, tmp_path, monkeypatch, hub, kind):
    folder = write_checkpoint(tmp_path / "model", quantized("nvfp4"))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    (tmp_path / "mine.json").write_text(json.dumps(config))
    small = Shape("glm-5", HIDDEN, WIDTH, EXPERTS, 2), "nvfp4", MODELS["glm-5"][2]
    monkeypatch.setitem(MODELS, "glm-5", small)
    model = {"name": "GLM-5", "file": tmp_path / "mine.json", "folder": folder, "hub": "some/model"}
    option = "--model", model[kind]

    report = command("plan --json", *option)
    assert (report["format"], report["model"]["hidden"]) == ("nvfp4", HIDDEN)
    command(TUNE, *option)
    (entry,) = json.loads((tmp_path / "knobs.json").read_text())["entries"]
    assert (entry["dtype"], entry["num_experts"]) == ("nvfp4+bf16", EXPERTS)
    command(BENCH, *option, "--json", tmp_path / "run.json")
    (row,) = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert (row["format"], row["intermediate"], row["failure"]) == ("nvfp4", WIDTH, None)
    assert "model.safetensors" not in hub
    output = command("run --device cpu --tokens 2", *option)
    assert ", nvfp4" in output
    assert ("(random)" in output) == (kind in ("name", "file"))


@pytest.mark.parametrize("stored", ["bf16", "nvfp4", 32, 128])
def test_a_models_layer_finds_what_was_tuned_for_it(command, tmp_path, stored):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128}
    folder = write_checkpoint(tmp_path / "model", quantized(stored, 0, 256, 128), **sizes)
    command(TUNE, "--model", folder, "--base-knobs", '{"patch_blocks": 5}')
    config = load_model_config(folder)
    arguments = BootstrapConfig(1, 0), config.fleet_params(4), load_experts(folder, 0)
    layer = MoEEpLayer(*arguments, backend=MegaConfig(config.megakernel()))
    assert layer.describe()["knobs"] == {"patch_blocks": 5}


def test_bad_uses(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_checkpoint(tmp_path / "glm-5", quantized("bf16"))
    assert command("plan --json --model glm-5")["model"]["hidden"] == HIDDEN
    for words in ("run", "plan", TUNE, BENCH):
        assert "deepseek-v3, " in command(words, "--model", "deepseek", status=2)
        assert "Give the folder" in command(words, "--model", "glm-5/model.safetensors", status=2)
    assert "--model, or --intermediate, " in command(TUNE, "--hidden", 32, status=2)
    assert "its own sizes" in command(TUNE, "--model", folder, "--topk", 1, status=2)
    assert "with weights" in command("run --model kimi-k2 --layer 1", status=2)
    options = "--model", folder, "--json", folder / "config.json"
    assert "a file of --model" in command(BENCH, *options, status=2)


def test_version_and_that_run_leaves_out_the_benchmark():
    program = """
import sys
from moe_ep.cli import main
assert main("run --device cpu --ranks 1 --tokens 1".split()) == 0
assert not [name for name in sys.modules if name.startswith("moe_ep.bench")]
main(["--version"])
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines()[-1].startswith("moe-ep ")


@pytest.mark.parametrize("name", ["run", "bench", "tune", "plan", "doctor"])
def test_every_command_takes_version(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--version"])
    assert capsys.readouterr().out.startswith("moe-ep ")


@pytest.mark.parametrize("words", ["plan", "run --device cpu", BENCH, TUNE])
@pytest.mark.parametrize(("text", "cause"), [('{"hidden', "cannot be read"), ("[]", "holds no")])
def test_a_broken_config_file_is_named(command, tmp_path, words, text, cause):
    (tmp_path / "mine.json").write_text(text)
    assert f"mine.json {cause}" in command(words, "--model", tmp_path / "mine.json", status=2)


def test_more_gpus_are_not_advised_where_the_other_weights_fill_each(command):
    assert "Use more GPUs" in command("plan --model kimi-k2", status=1)
    output = command("plan --model kimi-k3 --gpus 256", status=1)
    assert "Use more GPUs" not in output
    assert "--other-weights" in output


def test_kimi_k2_needs_more_than_a_host(command):
    plans = command("plan --json --model kimi-k2 --gpus 1 2 8 32", status=1)["plans"]
    assert [each["recommended"] is not None for each in plans] == [False, False, False, True]
    best = plans[-1]["paths"][0]
    experts = 60 * 384 * 3 * 7168 * 2048 / 32
    assert best["kv_cache_bytes"] == pytest.approx(80e9 - 14.1e9 - experts, rel=0.06)
    assert "left for the KV cache" in command("plan --model qwen3-30b --gpus 1")
    (alone,) = command("plan --json --model kimi-k2 --gpus 2 --layers 1")["plans"]
    assert (alone["layers"], alone["other_weights_gb"]) == (1, 0)


@pytest.mark.parametrize(
    ("name", "billions", "other_bytes"),
    [("qwen3-235b", 235, 2), ("gpt-oss-120b", 117, 2), ("deepseek-v3", 671, 1), ("glm-5", 744, 2)],
)
def test_known_models_add_up_to_their_published_size(name, billions, other_bytes):
    shape, _, footprint = MODELS[name]
    experts = footprint.layers * shape.experts * 3 * shape.hidden * shape.intermediate
    assert experts / 1e9 + footprint.other_gb / other_bytes == pytest.approx(billions, rel=0.005)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "granitemoe", "nemotron_h"])
def test_a_plan_counts_what_transformers_holds(command, tmp_path, family):
    model = save_model(family, tmp_path / "model")
    sizes = {name: 2 * each.numel() for name, each in model.named_parameters()}
    other = sum(size for name, size in sizes.items() if ".experts." not in name)
    layers = len({name.split(".experts.")[0] for name in sizes if ".experts." in name})
    (tmp_path / "mine.json").write_bytes((tmp_path / "model/config.json").read_bytes())
    for source in ("model", "mine.json"):
        (plan,) = command("plan --json --gpus 1 --model", tmp_path / source)["plans"]
        assert plan["layers"] == layers
        assert plan["other_weights_gb"] * 1e9 == pytest.approx(other, rel=1e-3)
        best = plan["paths"][0]
        assert best["kv_cache_bytes"] == pytest.approx(80e9 - other - best["total_bytes"], abs=1e3)


def test_a_layer_in_another_format_counts_and_the_prediction_head_does_not(command, tmp_path):
    layers = [quantized("bf16"), *(quantized("nvfp4", layer) for layer in (1, 2, 3))]
    tensors = {name: tensor for layer in layers for name, tensor in layer.items()}
    folder = write_checkpoint(tmp_path / "model", tensors, shards=2, num_hidden_layers=3)
    report = command("plan --json --gpus 2 --model", folder)
    wide, narrow = (sum(each.nbytes for each in layer.values()) for layer in layers[:2])
    assert (report["format"], report["plans"][0]["layers"]) == ("nvfp4", 3)
    assert report["plans"][0]["other_weights_gb"] * 1e9 == pytest.approx((wide - narrow) / 2)

    (folder / "part-1.safetensors").unlink()
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    output = command("plan --model", folder)
    assert all(words in output for words in ("in nvfp4", "3 MoE layer", "NOT counted"))
