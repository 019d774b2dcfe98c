"""`vllm serve` on loopback, and how far its log-probabilities are from transformers'."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

_START_S = 600
_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # For /sleep and /collective_rpc.
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}
# Engines that share a GPU cannot measure its memory, and so are told how much to take.
_ARGUMENTS = """--host 127.0.0.1 --served-model-name model --skip-tokenizer-init
    --api-server-count 1 --max-model-len 1024 --max-num-batched-tokens 512 --max-num-seqs 64
    --no-enable-prefix-caching --kv-cache-memory-bytes 128M --gpu-memory-utilization 0.01
    --disable-custom-all-reduce"""
_BY_DEVICE = {
    "cuda": "--worker-cls vllm_workers.OneGpuWorker --cudagraph-capture-sizes 1 2 4 16 64",
    "cpu": "--worker-cls vllm_cpu_engine.HostWorker --enforce-eager --no-async-scheduling",
}
# A checkout that is not installed has no entry point.
_ENTRY_POINTS = "[vllm.general_plugins]\nmoe_ep = moe_ep.integrations.vllm:register\n"
_HOST_PLATFORM = "[vllm.platform_plugins]\nhost = vllm_platform:activate\n"
_DIRECTLY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """It starts at once, and the first request waits for it. `folder` gets its log."""

    def __init__(self, folder, model, device, arguments="", *, ours=True):
        package = folder / "plug_ins-0.dist-info"
        package.mkdir(parents=True)
        (package / "METADATA").write_text("Name: plug-ins\nVersion: 0\n")
        (package / "entry_points.txt").write_text(
            _ENTRY_POINTS + _HOST_PLATFORM * (device == "cpu")
        )
        self._claim = socket.socket()  # It never listens, and keeps other engines off the port.
        self._claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._claim.bind(("127.0.0.1", 0))
        self._port = self._claim.getsockname()[1]
        paths = folder, Path(__file__).parent, os.environ.get("PYTHONPATH")
        environment = _ENVIRONMENT | {
            "MOE_EP_VLLM": str(int(ours)),
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "TIKTOKEN_ENCODINGS_BASE": str(folder),  # Or gpt-oss would download a vocabulary.
        }
        if device == "cpu":  # These save most of the start.
            environment |= {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "TORCHDYNAMO_DISABLE": "1"}
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        command += f"--port {self._port} {_ARGUMENTS} {_BY_DEVICE[device]} {arguments}".split()
        self._log, self._is_ready = folder / "server.log", False
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                env=os.environ | environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            print(self.log()[-6000:])
        with suppress(ProcessLookupError):  # It stops if it loses a rank.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._claim.close()

    def log(self):
        return self._log.read_text(errors="replace")

    def post(self, path, body=None):
        deadline = time.monotonic() + _START_S
        while not self._is_ready:
            assert self._process.poll() is None, "vLLM did not start"
            assert time.monotonic() < deadline, "vLLM is still starting"
            time.sleep(0.2)
            self._is_ready = "Application startup complete" in self.log()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._port}{path}",
            json.dumps(body or {}).encode(),
            {"Content-Type": "application/json"},
        )
        with _DIRECTLY.open(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def ask_workers(self, method, **arguments):
        answer = self.post("/collective_rpc", {"method": method, "kwargs": arguments})
        return answer and answer["results"]

    def complete(self, prompts, tokens, **more):
        body = {"prompt": prompts, "max_tokens": tokens, "ignore_eos": True, "seed": 0}
        return self.post("/v1/completions", body | more)["choices"]

    def sample(self, batches):
        """For each prompt: its length, all the tokens, and their log-probabilities."""
        rng, rows = random.Random(0), []
        wanted = {"logprobs": 0, "prompt_logprobs": 0}
        wanted |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        for lengths, count in batches:
            prompts = [rng.choices(range(2, 256), k=length) for length in lengths]
            for prompt, choice in zip(
                prompts, self.complete(prompts, count, **wanted), strict=True
            ):
                read = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
                logprobs = [step[str(token)]["logprob"] for token, step in read]
                logprobs += choice["logprobs"]["token_logprobs"]
                rows.append((len(prompt), prompt + choice["token_ids"], logprobs))
        return rows


class Reference:
    """transformers' own experts, on the CPU. It is fed the engine's tokens."""

    def __init__(self, folder, dtype=torch.float32, *, drops_experts=False):
        self._model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, experts_implementation="eager"
        ).requires_grad_(False)
        for name, parameter in self._model.named_parameters():
            if drops_experts and name.endswith("experts.down_proj"):
                parameter[::8] = 0

    def logprobs(self, tokens):
        ids = torch.tensor(tokens)
        found = self._model(ids[None]).logits[0, :-1].float().log_softmax(-1)
        return found.gather(1, ids[1:, None])[:, 0]

    def errors(self, rows):
        """The median and the mean of the differences, in prompts and in new tokens."""
        read, written = [], []
        for length, tokens, logprobs in rows:
            error = (self.logprobs(tokens) - torch.as_tensor(logprobs)).abs()
            read.append(error[: length - 1]), written.append(error[length:])
        parts = torch.cat(read), torch.cat(written)
        return torch.tensor([figure for x in parts for figure in (x.median(), x.mean())])
