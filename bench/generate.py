"""Times transformers' `generate` with our experts and with its own.

python -m bench.generate [--json FILE]
"""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch
import transformers
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from bench.program import Program
from moe_ep.integrations.transformers import NAME
from moe_ep.reference import ERROR_BOUNDS, compare

QWEN3_30B: dict[str, Any] = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
BATCHES = (1, 64)

# `generate` swaps grouped_mm for batched_mm while it decodes. Under another name it does not.
_GROUPED_THROUGHOUT = "grouped_mm_throughout"
_RUNS = {NAME: 5, "grouped_mm": 5, _GROUPED_THROUGHOUT: 5, "eager": 1}


def measure(
    sizes: dict[str, Any], layers: int, prompt: int, new_tokens: int, device: torch.device
) -> dict[str, Any]:
    """The median seconds of a greedy `generate` on random weights, by batch and implementation."""
    ALL_EXPERTS_FUNCTIONS.register(_GROUPED_THROUGHOUT, ALL_EXPERTS_FUNCTIONS["grouped_mm"])
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(num_hidden_layers=layers, **sizes)
    with device:
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval()
    error = _check_experts(model, device)

    def seconds(tokens: torch.Tensor, count: int) -> float:
        start = time.perf_counter()
        mask = torch.ones_like(tokens)
        model.generate(tokens, attention_mask=mask, max_new_tokens=count, do_sample=False).cpu()
        return time.perf_counter() - start

    rows = []
    for batch in BATCHES:
        tokens = torch.randint(config.vocab_size, (batch, prompt), device=device)
        for name, runs in _RUNS.items():
            model.set_experts_implementation(name)
            seconds(tokens, new_tokens if runs > 1 else 2)
            median = statistics.median(seconds(tokens, new_tokens) for _ in range(runs))
            rows.append({"batch": batch, "experts": name, "seconds": median, "runs": runs})
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "model": sizes | {"layers": layers, "prompt": prompt, "new_tokens": new_tokens},
        "experts_error": error,
        "rows": rows,
    }


def _check_experts(model: Any, device: torch.device) -> float:
    """Holds the first layer's experts to the stock ones, which round in bf16 too."""
    block = model.model.layers[0].mlp
    x = torch.randn(1, 256, model.config.hidden_size, device=device, dtype=torch.bfloat16)
    outputs = []
    for name in (NAME, "grouped_mm"):
        model.set_experts_implementation(name)
        outputs.append(block(x)[0].double())
    accuracy = compare(*outputs)
    if not accuracy.meets(2 * ERROR_BOUNDS["bf16"]):
        raise SystemExit(f"Our experts differ from transformers': {accuracy}.")
    return accuracy.overall


def report(results: dict[str, Any]) -> str:
    """A line for each row, with its time over ours."""
    ours = {row["batch"]: row["seconds"] for row in results["rows"] if row["experts"] == NAME}
    lines = [f"generate on {results['device']}, transformers {results['transformers']}"]
    lines += [
        f"batch {row['batch']:<3} {row['experts']:<22} {row['seconds'] * 1e3:8.1f} ms "
        f"{row['seconds'] / ours[row['batch']]:6.2f}x"
        for row in results["rows"]
    ]
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    """Four layers of Qwen3-30B's size, with a prompt of 128 tokens and 32 new ones."""
    program = Program("generate", main.__doc__, measures=True)
    with program.running(argv) as args, torch.no_grad():
        if args.device.type != "cuda":
            raise ValueError("this benchmark needs a GPU")
        results = measure(QWEN3_30B, 4, 128, 32, args.device)
    print(report(results))
    program.record(**results)


if __name__ == "__main__":
    main()
