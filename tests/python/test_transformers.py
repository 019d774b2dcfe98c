"""transformers' models give the stock logits with our experts, on one rank and on two."""

import copy
import json
import re

import pytest
import torch

from manual import examples, run_two_ranks_on_the_cpu
from moe_ep import MoEEpConfigError, MoEWeightPack, dequantize, quantize, run_ranks
from moe_ep.integrations.transformers import distribute_experts
from saved_models import EXPERTS, HIDDEN, WIDTH, make_model, save_model

FAMILIES = ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"]
TIMEOUT = {"timeout_s": 30.0}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def load(family, device="cpu", implementation="eager", **options):
    return make_model(family, experts_implementation=implementation, **options).to(device).eval()


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def prompts(device, shapes=((2, 24), (1, 7))):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(256, shape, generator=generator).to(device) for shape in shapes]


def error(found, expected):
    return ((found.double() - expected).norm(dim=-1) / expected.double().norm(dim=-1)).flatten()


def assert_as_stock(logits, stock, prompt):
    """Ours may be little farther from the model in float32 than the stock bf16 logits are."""
    exact = copy.deepcopy(stock).float()(prompt).logits
    ours, theirs = error(logits, exact), error(stock(prompt).logits, exact)
    # Rounding sends a few tokens to other experts, in either implementation.
    assert ours.quantile(0.75) < 1.5 * theirs.quantile(0.75) < 0.08, (ours, theirs)


@pytest.mark.parametrize("family", [*FAMILIES, "granitemoe", "nemotron_h"])
def test_experts_implementation(device, family):
    stock, model = load(family, device), load(family, device, "moe_ep")
    calls = []
    for module in experts_of(model):
        module.register_forward_hook(lambda _, inputs, y: calls.append((inputs, y)))
    prompt = prompts(device)[0]
    assert_as_stock(model(prompt).logits, stock, prompt)
    for module, ((x, ids, weights), y) in zip(experts_of(stock), calls, strict=True):
        assert error(y, module.float()(x.float(), ids, weights.float())).max() < 1e-2
    assert all(module._moe_ep.layer.describe() for module in experts_of(model))


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks(device, family):
    stock, batches = load(family, device), prompts(device)
    models = [copy.deepcopy(stock) for _ in batches]

    @torch.no_grad()
    def work(bootstrap):
        model = models[bootstrap.rank]
        layers = distribute_experts(model, bootstrap, max_tokens_per_rank=64, **TIMEOUT)
        logits = model(batches[bootstrap.rank]).logits
        for layer in layers:
            layer.check()
        return logits, layers[0].describe()["packed_weight_bytes"]

    results = run_ranks(work, 2, device)
    alone = copy.deepcopy(stock)
    whole = distribute_experts(alone, max_tokens_per_rank=16)[0].describe()["packed_weight_bytes"]
    assert_as_stock(results[0][0], stock, batches[0])
    for (logits, held), prompt, model in zip(results, batches, models, strict=True):
        assert torch.equal(logits, alone(prompt).logits)
        assert held == whole / 2
        assert not any(".experts." in name for name, _ in model.named_parameters())


SERVE = """
import os, sys, torch, moe_ep
assert not {{"transformers", "vllm", "torch._dynamo"}} & set(sys.modules)
rank = int(os.environ["RANK"])
name, device, prompt = sys.argv[1], "cpu", torch.arange(5)[None] + rank
{}
alone = tokens
{}
assert torch.equal(tokens, alone) and tokens.shape == (1, 21)
os.write(1, f"rank {{rank}} passed".encode())
"""


def test_the_manuals_examples_under_torchrun(tmp_path):
    save_model("qwen3_moe", tmp_path / "model")
    (tmp_path / "serve.py").write_text(SERVE.format(*examples("frameworks.md", "transformers")))
    run_two_ranks_on_the_cpu(tmp_path / "serve.py", tmp_path / "model")


def routed(tokens=9):
    torch.manual_seed(0)
    weights, ids = torch.randn(tokens, EXPERTS).softmax(1).topk(2)
    return torch.randn(tokens, HIDDEN).bfloat16(), ids, weights


def test_the_copy_follows_the_modules_weights():
    model, inputs = load("mixtral", implementation="moe_ep"), routed()
    module = experts_of(model)[0]
    y = module(*inputs)
    twin = experts_of(copy.deepcopy(model))[0]
    module.down_proj.mul_(2)
    assert torch.equal(module(*inputs), 2 * y)
    assert torch.equal(twin(*inputs), y)


def test_the_sentinel_of_stock_expert_parallelism_is_skipped(device):
    module = experts_of(load("mixtral", device, "moe_ep"))[0]
    x, ids, weights = (tensor.to(device) for tensor in routed())
    weights[:, 1] = 0
    expected = module(x, ids, weights)
    ids[:, 1] = EXPERTS
    assert torch.equal(module(x, ids, weights), expected)


def test_fp8_experts():
    from transformers.integrations import finegrained_fp8 as fp8
    from transformers.integrations.moe import use_experts_implementation

    stock, (x, ids, weights) = experts_of(load("qwen3_moe"))[0], routed()
    pack = quantize(MoEWeightPack(stock.gate_up_proj, stock.down_proj), "fp8_block")
    config = copy.deepcopy(stock.config)
    config._experts_implementation = "moe_ep"
    table = {"experts_interface": fp8.ALL_FP8_EXPERTS_FUNCTIONS}
    module = use_experts_implementation(fp8.FP8Experts, **table)(config, block_size=(128, 128))
    names = "gate_up_proj", "down_proj", "gate_up_proj_scale_inv", "down_proj_scale_inv"
    tensors = pack.w13, pack.w2, pack.w13_scale, pack.w2_scale
    module.load_state_dict(dict(zip(names, tensors, strict=True)))
    stock.gate_up_proj.data, stock.down_proj.data = dequantize(pack).w13, dequantize(pack).w2
    assert error(module(x, ids, weights), stock(x.float(), ids, weights)).mean() < 7e-2
    assert module._moe_ep.layer.describe()["weight_format"] == "fp8_block"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes_warn(dtype):
    module = experts_of(load("gpt_oss", implementation="moe_ep", dtype=dtype))[0]
    x, ids, weights = routed()
    with pytest.warns(UserWarning, match="computes in bfloat16"):
        y = module(x.to(dtype), ids, weights)
    expected = experts_of(load("gpt_oss", dtype=dtype))[0].float()(x.float(), ids, weights)
    assert y.dtype == dtype and error(y, expected).max() < 2e-2


def test_options_reach_the_kernel_and_the_model_compiles():
    model, prompt = load("qwen3_moe"), prompts("cpu")[1]
    facts = distribute_experts(model, weight_format="mxfp4")[0].describe()
    assert facts["weight_format"] == "mxfp4"
    assert facts["packed_weight_bytes"] < EXPERTS * 3 * HIDDEN * WIDTH * 2
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(compiled(prompt).logits, model(prompt).logits)


def test_refusals():
    with pytest.raises(MoEEpConfigError, match="Linear, which has no experts"):
        distribute_experts(torch.nn.Linear(2, 2))
    with pytest.raises(MoEEpConfigError, match="MixtralExperts has an activation that is none of"):
        distribute_experts(load("mixtral", settings={"hidden_act": "gelu"}))
    model = load("mixtral", implementation="moe_ep")
    with torch.enable_grad(), pytest.raises(NotImplementedError, match="inference only"):
        experts_of(model)[0](*routed()).sum().backward()
    with pytest.raises(MoEEpConfigError, match="format"):
        distribute_experts(model, weight_format="fp3")
    distribute_experts(model)
    with pytest.raises(MoEEpConfigError, match="distributed already"):
        distribute_experts(model)


def test_the_generate_benchmark_on_a_small_model(device):
    from moe_ep.bench import generate

    small = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 8, "vocab_size": 64}
    results = generate.measure(generate.QWEN3_30B | small, 1, 2, 2, torch.device(device))
    assert 0 < results["experts_error"] < 2e-2
    assert re.search(r"batch 64 +moe_ep +[\d.]+ ms +1.00x", generate.report(results))


def test_the_perplexity_benchmark_on_a_small_model(tmp_path, capsys, device):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    from moe_ep.bench import perplexity

    model = save_model("granitemoe", tmp_path).eval()
    letters = Tokenizer(models.BPE({chr(code): code for code in range(256)}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path)
    text, output = tmp_path / "text", tmp_path / "results.json"
    text.write_text("Rivers carry rain back to the sea, though slowly.")
    command = [str(tmp_path), f"--text={text}", f"--json={output}", f"--device={device}"]
    perplexity.main([*command, "--tokens=41", "--context=32", "--formats", "bf16", "mxfp4"])
    assert re.search(r"mxfp4 +[\d.]+ +[+-][\d.]+% \+- [\d.]+%", capsys.readouterr().out)

    ids = torch.tensor([list(text.read_bytes())])
    windows = ids[:, :33], ids[:, 32:41]
    loss = sum(model(window, labels=window).loss * (window.numel() - 1) for window in windows) / 40
    stock, bf16, mxfp4 = json.loads(output.read_text())["rows"]
    assert stock["perplexity"] == pytest.approx(float(loss.exp()), rel=2e-2)
    assert mxfp4["change"] == pytest.approx(mxfp4["perplexity"] / stock["perplexity"] - 1)
    assert 0 < bf16["standard_error"] < mxfp4["standard_error"]

    text.write_text("")
    for option, message in (
        ("--tokens=9", "finds 0 tokens"),
        (f"--text={tmp_path / 'absent'}", "pass a file of UTF-8 text"),
        ("--context=0", "--context is 0"),
    ):
        with pytest.raises(SystemExit):
            perplexity.main([*command, option])
        assert message in capsys.readouterr().err
