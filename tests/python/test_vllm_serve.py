"""`vllm serve` with the plug-in, as a client sees it. On a GPU, `-n 4 -s` runs several at once.

Its log-probabilities must be as close to transformers' in float32 as a yardstick's are. That is
stock vLLM on a GPU, and transformers in bf16 on the CPU, where vLLM has no experts of its own.
"""

import json
import os
import re
import signal
import sys
import threading
import urllib.error
from importlib.util import find_spec

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from engine_checkpoints import save_checkpoints, save_narrow
from moe_ep import have_nixl_ep
from vllm_server import Reference, Server

pytestmark = pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM")

# Equally exact engines differ by chance. A few tokens that change experts make most of a mean.
SLACK = torch.tensor([1.3, 2, 1.3, 2])

_EXPERTS = r"\.(experts|shared_experts?)\."
_SIZES = {"hidden_size": 512, "num_experts_per_tok": 4, "initializer_range": 0.04}
_QWEN = {"num_experts": 16, "moe_intermediate_size": 256, "head_dim": 128, "norm_topk_prob": True}
_DEEPSEEK = {
    "shared_too": True,
    "first_k_dense_replace": 0,
    "n_routed_experts": 16,
    "moe_intermediate_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "q_lora_rank": 256,
    "kv_lora_rank": 512,
}
_QWEN_NEXT = _QWEN | {"shared_expert_intermediate_size": 256}
_GPT_OSS = {"num_local_experts": 16, "hidden_size": 960, "intermediate_size": 960}
# The family, the quantisation, the sizes, and our name for the format.
MODELS = {
    "qwen3": ("qwen3_moe", None, _QWEN, "bf16"),
    "qwen3_fp8": ("qwen3_moe", "block FP8", _QWEN, "fp8_block"),
    "deepseek_fp8": ("deepseek_v3", "block FP8", _DEEPSEEK, "fp8_block"),
    "qwen3_next": ("qwen3_next", None, _QWEN_NEXT, "bf16"),
    "gpt_oss": ("gpt_oss", "MXFP4", _GPT_OSS, "mxfp4"),
    "qwen3_int4": ("qwen3_moe", "compressed INT4", _QWEN, "int4"),
}
# Prompts' lengths, and new tokens: an idle rank, padded graphs, and a prefill in chunks.
BATCHES = {
    "cuda": [([9], 8), ([3, 5, 17], 6), ([1, 33, 64, 257, 700, *range(2, 22), *range(2, 30)], 16)],
    "cpu": [([9], 4), ([1, 33, 520, *range(2, 22)], 16)],
}
# Stock's. Whole decode steps are still graphs, and it starts sooner than with the compiler.
UNCOMPILED = '--compilation-config {"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}'
DP = "-dp 2 --distributed-executor-backend uni"  # Each worker is in its scheduler's process.
TP = "-tp 2 --distributed-executor-backend mp"
SLEEPS = "--enable-sleep-mode"
TWO_HOSTS = DP + ' -ep --additional-config {"host_each":true}'
EPLB = "--enable-eplb --eplb-config " + json.dumps(
    {"window_size": 8, "step_interval": 12, "num_redundant_experts": 2, "use_async": False}
    | {"communicator": "torch_gloo"},
    separators=(",", ":"),
)


class Trial:
    """One model's checkpoints and its yardstick, which tests in several processes share."""

    def __init__(self, name, device, shared, own):
        self.name, self.device, self._own = name, device, own
        self.folder = shared / f"{name}-{device}"
        family, quantization, sizes, self.format = MODELS[name]
        with FileLock(f"{self.folder}.lock"):
            if not self.folder.exists():
                save_checkpoints(self.folder, family, quantization, **_SIZES | sizes)
                save_narrow(self.folder)

    def serve(self, arguments=""):
        return Server(self._own / "ours", self.folder / "first", self.device, arguments)

    def yardstick(self, rows=None, checkpoint="first"):
        plain, file = self.folder / f"{checkpoint}.plain", self.folder / f"{checkpoint}.json"
        if self.device == "cpu":
            rounded = Reference(plain, torch.bfloat16)
            return Reference(plain).errors([(n, ids, rounded.logprobs(ids)) for n, ids, _ in rows])
        with FileLock(f"{file}.lock"):
            if not file.exists():
                arguments = UNCOMPILED + " --moe-backend triton" * (self.format == "int4")
                own, model = self._own / f"stock-{checkpoint}", self.folder / checkpoint
                with Server(own, model, "cuda", arguments, ours=False) as stock:
                    rows = stock.sample(BATCHES["cuda"])
                    assert "moe_ep serves" not in stock.log()
                file.write_text(json.dumps(Reference(plain).errors(rows).tolist()))
        return torch.tensor(json.loads(file.read_text()))

    def check(self, server, when, checkpoint="first"):
        """Returns the rows, and the bound that they meet."""
        rows = server.sample(BATCHES[self.device])
        errors = Reference(self.folder / f"{checkpoint}.plain").errors(rows)
        yardstick = self.yardstick(rows, checkpoint)
        self.report(when, ours=errors, yardstick=yardstick)
        assert (errors <= SLACK * yardstick).all()
        return rows, SLACK * yardstick

    def check_start(self, server, *, in_place=False):
        if self.device == "cuda":
            self.yardstick()  # Stock vLLM runs while ours starts.
        rows, bound = self.check(server, "at the start")
        control = Reference(self.folder / "first.plain", drops_experts=True).errors(rows)
        self.report("without an eighth of the experts", control=control)
        assert (control > bound).all()
        assert "moe_ep serves 2 of 2 MoE layers" in server.log()
        weights = "vLLM's weights in place" if in_place else "packed weights"
        assert f"({self.format}) on {weights}" in server.log()
        if self.device == "cuda":
            self._graphs = self._count_graphs(server)

    def check_again(self, server, when, checkpoint):
        """The graphs of the start still serve."""
        self.check(server, when, checkpoint)
        if self.device == "cuda":
            assert self._count_graphs(server) == self._graphs

    def _count_graphs(self, server):
        ranks = server.ask_workers("facts")
        assert all(facts["replays"] > 0 for facts in ranks)
        return [facts["captures"] for facts in ranks]

    def check_memory(self, server):
        """vLLM counts the experts' weights, and no second copy of them."""
        (facts,) = server.ask_workers("facts")
        tensors = load_file(self.folder / "first/model.safetensors")
        saved = sum(x.nbytes for key, x in tensors.items() if re.search(_EXPERTS, key))
        assert 0.99 * saved < facts["expert_bytes"] < min(1.1 * saved, facts["model_bytes"])

    def check_reload(self, server):
        with pytest.raises(urllib.error.HTTPError):
            server.ask_workers("reload_weights", weights_path=str(self.folder / "narrow"))
        assert re.search(r"\.experts\.\S+ has the shape .*, and the model's is", server.log())
        self.check_again(server, "after a refused reload", "first")
        server.ask_workers("reload_weights", weights_path=str(self.folder / "retrained"))
        self.check_again(server, "after a reload", "retrained")

    def check_sleep(self, server, checkpoint):
        server.post("/sleep?level=1")
        server.post("/wake_up")
        self.check_again(server, "after a sleep", checkpoint)

    def report(self, when, **figures):
        text = "; ".join(f"{k} {' '.join(f'{x:.4f}' for x in v)}" for k, v in figures.items())
        print(f"{self._own.name}, {self.name} {when}: {text}", file=sys.stderr)


@pytest.fixture
def trial(tmp_path_factory, tmp_path, monkeypatch):
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    monkeypatch.setenv("VLLM_CACHE_ROOT", os.environ.get("VLLM_CACHE_ROOT", str(shared / "cache")))
    return lambda name, device: Trial(name, device, shared, tmp_path)


def assert_a_killed_rank_fails_the_request(server):
    victim = server.ask_workers("facts")[-1]["pid"]
    threading.Timer(0.3, os.kill, (victim, signal.SIGKILL)).start()
    with pytest.raises(urllib.error.HTTPError) as caught:
        server.complete([[2, 3]] * 4, 1000)
    assert caught.value.code >= 500


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "qwen3_int4"])
def test_ranks_balance_sleep_and_die(trial, name):
    model = trial(name, "cuda")
    with model.serve(f"{DP} -ep {EPLB} {SLEEPS}") as server:
        model.yardstick()
        before = server.ask_workers("facts")[0]["placement"]
        model.check_start(server, in_place=name == "qwen3")
        assert server.ask_workers("facts")[0]["placement"] != before
        model.check_sleep(server, "first")
        assert_a_killed_rank_fails_the_request(server)


@pytest.mark.skipif(not have_nixl_ep(), reason="needs NIXL")
def test_two_hosts(trial, device):
    model = trial("qwen3_next" if device == "cpu" else "deepseek_fp8", device)
    with model.serve(TWO_HOSTS) as server:
        model.check_start(server)
        assert "2 hosts meet by NIXL" in server.log()
        model.check_reload(server)
        assert_a_killed_rank_fails_the_request(server)


def test_tensor_parallel_workers_stay_in_step_after_a_refusal(trial):
    model = trial("qwen3", "cpu")
    with model.serve(TP) as server:
        model.check_reload(server)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "qwen3_fp8", "qwen3_next", "deepseek_fp8"])
def test_one_gpu(trial, name):
    model = trial(name, "cuda")
    with model.serve() as server:
        model.check_start(server)
        shared = ", and runs the shared experts of 2" * (name in ("qwen3_next", "deepseek_fp8"))
        assert f"it routes 2{shared}." in server.log()
        model.check_reload(server)
        model.check_memory(server)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_fp8", "gpt_oss", "qwen3_int4"])
def test_one_gpu_that_sleeps(trial, name):
    model = trial(name, "cuda")
    with model.serve(SLEEPS) as server:
        model.check_start(server, in_place=name == "qwen3_fp8")
        model.check_reload(server)
        model.check_sleep(server, "retrained")
        server.post("/sleep?level=2")  # It discards the weights.
        server.post("/wake_up")
        server.ask_workers("reload_weights", weights_path=str(model.folder / "first"))
        model.check_again(server, "after a deep sleep and a reload", "first")
        model.check_memory(server)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("qwen3", DP),
        ("gpt_oss", f"{DP} -ep"),
        ("deepseek_fp8", f"{DP} -ep"),
        ("qwen3_fp8", TP),
        ("deepseek_fp8", f"{TP} -ep"),
    ],
    ids=["data", "data_and_expert", "shared_experts", "tensor", "tensor_and_expert"],
)
def test_two_ranks(trial, name, ranks):
    model = trial(name, "cuda")
    with model.serve(ranks) as server:
        model.check_start(server)
        model.check_reload(server)
