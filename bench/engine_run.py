"""One engine of bench.engine. Its arguments: FOLDER MODEL TABLES_OF [vLLM's arguments]"""

from __future__ import annotations

import itertools
import json
import os
import random
import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import vllm
from vllm.utils.argparse_utils import FlexibleArgumentParser

from bench.engine import SHAPES
from bench.engine_models import save_config

PREFILL = 4, 2048  # Prompts and their length: one step of vLLM's.
BATCHES, CONTEXT = (1, 16, 128), 64
WINDOWS, STEPS = 5, 16

_SETTINGS = """--skip-tokenizer-init --max-model-len 4096 --max-num-batched-tokens 8192
    --max-num-seqs 128 --no-enable-prefix-caching --disable-log-stats --kv-cache-memory-bytes 2600M
    --cudagraph-capture-sizes 1 16 128 --worker-extension-cls bench.engine_run.Witness"""
_WARM_STEPS = 8
_IDS = itertools.count()


class Witness:
    """In each worker. Importing it there also registers the loader of random weights."""

    def experts(self: Any) -> str:
        """What runs them."""
        names = set()
        for name, module in self.get_model().named_modules():
            if name.endswith("routed_experts"):
                method = module.quant_method
                if kernel := method.moe_kernel:
                    names.add(type(kernel.fused_experts).__name__)
                else:
                    method.layer.check()
                    names.add(method.layer.describe()["kernel"])
        return ", ".join(sorted(names))


def borrow_tables(card: str, folder: Path) -> None:
    """vLLM looks for tuned tiles under this card's name, first in a folder of the user's."""
    from vllm.model_executor.layers.fused_moe import fused_moe

    files = list(Path(vllm.__file__).parent.glob("model_executor/layers/fused_moe/configs/*.json"))
    if not (tables := [x for x in files if f"device_name={card}" in x.stem.split(",")]):
        raise SystemExit(f"--tables-of is {card!r}, for which vLLM has none; try NVIDIA_H200.")
    own = fused_moe.get_config_file_name(1, 1, None).removesuffix(".json").split("=")[-1]
    for table in tables:
        shutil.copy(table, folder / table.name.replace(card, own))
    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(folder)


def step_ends(engine: Any, prompts: int, length: int, tokens: int) -> list[float]:
    """The seconds after which all the prompts had their first new token, their second, ..."""
    rng, vocabulary = random.Random(0), range(engine.model_config.get_vocab_size())
    how = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    for _ in range(prompts):
        prompt = {"prompt_token_ids": rng.choices(vocabulary, k=length)}
        engine.add_request(last := str(next(_IDS)), prompt, how)
    ends, start = [], time.perf_counter()
    while engine.has_unfinished_requests():
        if last in (served := [output.request_id for output in engine.step()]):
            ends.append(time.perf_counter() - start)
            if _WARM_STEPS < len(ends) < tokens - _WARM_STEPS // 2 and len(served) != prompts:
                raise SystemExit(
                    f"A step served {len(served)} of {prompts} requests; "
                    "give vLLM a larger --kv-cache-memory-bytes."
                )
    return ends


def measure(engine: Any) -> dict[str, list[float]]:
    """Milliseconds of wall time for a step, in each of several windows."""
    prefills = [step_ends(engine, *PREFILL, 1)[0] for _ in range(1 + WINDOWS)]
    seconds = {f"prefill {PREFILL[0] * PREFILL[1]}": prefills[1:]}
    for batch in BATCHES:
        ends = step_ends(engine, batch, CONTEXT, 2 * _WARM_STEPS + WINDOWS * STEPS)
        marks = ends[_WARM_STEPS::STEPS][: WINDOWS + 1]
        seconds[f"decode {batch}"] = [(b - a) / STEPS for a, b in itertools.pairwise(marks)]
    return {case: [round(1e3 * x, 3) for x in windows] for case, windows in seconds.items()}


def main(folder: Path, model: str, tables_of: str, *arguments: str) -> None:
    source = ["--model", model]
    if model in SHAPES:
        save_config(model, folder)
        source = ["--model", str(folder), "--load-format", "random"]
    if tables_of:
        borrow_tables(tables_of, folder)
    parser = vllm.EngineArgs.add_cli_args(FlexibleArgumentParser())
    settings = parser.parse_args([*source, *_SETTINGS.split(), *arguments])
    engine = vllm.LLMEngine.from_engine_args(vllm.EngineArgs.from_cli_args(settings))
    windows = measure(engine)
    result = {
        "vllm": vllm.__version__,
        "experts": engine.collective_rpc("experts")[0],
        "ms": {case: statistics.median(each) for case, each in windows.items()},
        "windows": windows,
    }
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
