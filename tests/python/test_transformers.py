"""transformers' models give the stock logits with our experts."""

import itertools
import json
import re

import pytest
import torch

from manual import examples, run_two_ranks_on_the_cpu
from moe_ep import MoEEpConfigError
from moe_ep.integrations import graphs
from moe_ep.integrations.transformers import distribute_experts
from saved_models import EXPERTS, save_model
from served_models import assert_as_stock, error, experts_of, load, prompts, routed

FAMILIES = ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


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


SERVE = """
import os, sys, torch, moe_ep
assert not {{"transformers", "vllm", "torch._dynamo"}} & set(sys.modules)
rank = int(os.environ["RANK"])
name, device, prompt = sys.argv[1], "cpu", torch.arange(5)[None] + rank
{}
alone = tokens
{}
{}
state = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).state_dict()
{}
assert torch.equal(model.generate(prompt, max_new_tokens=16), alone)
assert torch.equal(tokens, alone) and tokens.shape == (1, 21)
os.write(1, f"rank {{rank}} passed".encode())
"""


def test_the_manuals_examples_under_torchrun(tmp_path):
    save_model("qwen3_moe", tmp_path / "model")
    sections = (examples("frameworks.md", x) for x in ("transformers", "Updating weights for RL"))
    (tmp_path / "serve.py").write_text(SERVE.format(*itertools.chain(*sections)))
    run_two_ranks_on_the_cpu(tmp_path / "serve.py", tmp_path / "model")


def test_the_sentinel_of_stock_expert_parallelism_is_skipped(device):
    module = experts_of(load("mixtral", device, "moe_ep"))[0]
    x, ids, weights = (tensor.to(device) for tensor in routed())
    weights[:, 1] = 0
    expected = module(x, ids, weights)
    ids[:, 1] = EXPERTS
    assert torch.equal(module(x, ids, weights), expected)
    module._moe_ep.layer.check()
    ids[0, 1] = EXPERTS + 1
    with pytest.raises(MoEEpConfigError, match=str(EXPERTS + 1)):
        module(x, ids, weights)
        module._moe_ep.layer.check()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("options", [{}, {"weight_format": "bf16"}], ids=["in place", "owned"])
def test_a_graph_polls_the_layers_that_it_captured(monkeypatch, options, compiled):
    """Stands in for torch's graph, so that this much is tested without a GPU."""

    class Graph:
        capture_begin = capture_end = replay = lambda _: None

    layers = distribute_experts(model := load("mixtral"), max_tokens_per_rank=16, **options)
    first, second = experts_of(model)
    if compiled:
        torch.compiler.reset()
        first = torch.compile(first, fullgraph=True, backend="eager")
    first(*routed()), second(*routed())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    graphs._watch_graphs.__wrapped__()
    polled, graph = [], Graph()
    monkeypatch.setattr(graphs.WatchedLayer, "raise_recorded_errors", lambda x: polled.append(x))
    graph.capture_begin(), first(*routed()), graph.capture_end(), second(*routed())
    graph.replay()
    assert polled == layers[:1]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_an_activation_that_is_replaced_later_is_followed_or_refused(monkeypatch, compiled):
    stock, module = (experts_of(load("mixtral", "cpu", x))[0] for x in ("grouped_mm", "moe_ep"))
    inputs, silu = routed(), torch.nn.functional.silu
    expected = module(*inputs)
    torch.compiler.reset()
    run = torch.compile(module, backend="eager") if compiled else module
    assert torch.equal(run(*inputs), expected)

    def swapped(x):
        up, gate = x.chunk(2, -1)
        return silu(gate) * up

    with monkeypatch.context() as patch:
        patch.setattr(type(module), "_apply_gate", lambda _, x: swapped(x))
        assert error(run(*inputs), stock(*inputs)).max() < 2e-2
    assert torch.equal(run(*inputs), expected)
    module._apply_gate = stock._apply_gate = swapped
    assert error(run(*inputs), stock(*inputs)).max() < 2e-2
    del module._apply_gate, module.act_fn
    pairs = [(silu, torch.nn.functional.gelu)]
    if not compiled:
        pairs.append([torch.nn.Sequential(x) for x in (torch.nn.SiLU(), torch.nn.GELU())])
    for known, unknown in pairs:
        module.act_fn = known
        assert torch.equal(run(*inputs), expected)
        module.act_fn = unknown
        with pytest.raises(MoEEpConfigError, match="an activation that is none of"):
            run(*inputs)


@pytest.mark.gpu
def test_a_graphs_replay_raises_what_an_earlier_one_recorded():
    module = experts_of(load("mixtral", "cuda", "moe_ep"))[0]
    x, ids, weights = routed("cuda")
    expected = module(x, ids, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(x, ids, weights)
    graph.replay()
    assert torch.equal(y, expected)
    ids[0, 1] = EXPERTS + 1
    with pytest.raises(MoEEpConfigError, match=str(EXPERTS + 1)):
        graph.replay()
        ids[0, 1] = 0
        torch.cuda.synchronize()
        graph.replay()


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
    with pytest.raises(MoEEpConfigError, match="'timeout'; did you mean 'timeout_s'"):
        distribute_experts(model, timeout=3)
    distribute_experts(model, weight_format="bf16")
    with pytest.raises(MoEEpConfigError, match="distributed already"):
        distribute_experts(model)


def test_the_generate_benchmark_on_a_small_model(device):
    from bench import generate

    small = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 8, "vocab_size": 64}
    results = generate.measure(generate.QWEN3_30B | small, 1, 2, 2, torch.device(device))
    assert 0 < results["experts_error"] < 2e-2
    assert re.search(r"batch 64 +moe_ep +[\d.]+ ms +1.00x", generate.report(results))


def test_the_perplexity_benchmark_on_a_small_model(tmp_path, capsys, device):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    from bench import perplexity

    model = save_model("granitemoe", folder := tmp_path / "model").eval()
    letters = Tokenizer(models.BPE({chr(code): code for code in range(256)}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    text, output = tmp_path / "text", tmp_path / "results.json"
    text.write_text("Rivers carry rain back to the sea, though slowly.")
    command = [str(folder), f"--text={text}", f"--json={output}", f"--device={device}"]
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
        ("--context=0", "--context: '0' is not a whole number from 1"),
    ):
        with pytest.raises(SystemExit):
            perplexity.main([*command, option])
        assert message in capsys.readouterr().err
