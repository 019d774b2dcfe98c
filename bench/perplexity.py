"""Measures a transformers model's perplexity with its own experts and with ours in each format.

python -m bench.perplexity MODEL --text FILE [--json FILE]
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.program import Program
from moe_ep.checkpoint import load_model_config
from moe_ep.console.arguments import whole_number
from moe_ep.console.outputs import check_outputs
from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.transformers import distribute_experts

FORMATS = ("bf16", "fp8_block", "mxfp4", "nvfp4", "int4")
STOCK = "stock"


def read_tokens(name: str, text: Path, count: int) -> torch.Tensor:
    """The text's first `count` tokens, or all of a shorter one."""
    try:
        words = text.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise MoEEpConfigError(f"--text is {text}; pass a file of UTF-8 text ({error}).") from error
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise MoEEpConfigError(f"{name} needs a tokenizer that loads ({error}).") from error
    tokens = tokenizer(words, truncation=True, max_length=count).input_ids
    if len(tokens) < 3:
        raise MoEEpConfigError(
            f"{name}'s tokenizer finds {len(tokens)} tokens in {text}; at least 3 are needed."
        )
    return torch.tensor(tokens)


@torch.no_grad()
def _losses(
    name: str, experts: str, tokens: torch.Tensor, context: int, device: torch.device
) -> torch.Tensor:
    """The negative log-likelihood of every token but the first, from a freshly loaded model."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, use_safetensors=True
    )
    layers = []
    if experts != STOCK:
        layers = distribute_experts(
            model, device=device, max_tokens_per_rank=context, weight_format=experts
        )
    model.to(device)
    tokens, losses = tokens.to(device), []
    for window, targets in zip(tokens[:-1].split(context), tokens[1:].split(context), strict=True):
        logits = model(window[None], use_cache=False).logits[0].float()
        losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
    for layer in layers:
        layer.check()
        layer.destroy()
    return torch.cat(losses).cpu().double()


def measure(
    name: str, tokens: torch.Tensor, context: int, formats: Sequence[str], device: torch.device
) -> dict[str, Any]:
    """Perplexities over windows of `context` tokens, which do not overlap.

    A change's standard error comes from the tokens' paired losses, taken as independent.
    """
    losses = {each: _losses(name, each, tokens, context, device) for each in (STOCK, *formats)}
    rows = []
    for experts, loss in losses.items():
        difference = loss - losses[STOCK]
        ratio = float(difference.mean().exp())
        rows.append(
            {
                "experts": experts,
                "perplexity": float(loss.mean().exp()),
                "change": ratio - 1,
                "standard_error": ratio * float(difference.std()) / math.sqrt(len(loss)),
            }
        )
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "model": name,
        "tokens": len(tokens),
        "context": context,
        "rows": rows,
    }


def report(results: dict[str, Any]) -> str:
    """A line for each row, with its change from the stock experts."""
    title = "perplexity of {model} on {device}, {tokens} tokens in windows of {context}"
    stock, *ours = results["rows"]
    lines = [title.format(**results), f"{STOCK:<10} {stock['perplexity']:9.3f}"]
    lines += [
        f"{row['experts']:<10} {row['perplexity']:9.3f} "
        f"{row['change']:+8.2%} +- {row['standard_error']:.2%}"
        for row in ours
    ]
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    """A model's perplexity on a text, with its own experts and with ours in each format."""
    program = Program("perplexity", main.__doc__, measures=True)
    add = program.add_argument
    add("model", metavar="MODEL", help="an unquantised MoE model, as a folder or a hub id")
    add("--text", type=Path, required=True, metavar="FILE", help="UTF-8 text")
    add("--tokens", type=whole_number(3, 2**31), default=2048, help="read at most (%(default)s)")
    add("--context", type=whole_number(1, 2**31), default=1024, help="in a window (%(default)s)")
    add("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="all by default")
    with program.running(argv) as args:
        check_outputs({"--json": args.json}, {"--text": args.text, "the model": Path(args.model)})
        load_model_config(args.model)  # Refuses a dense model before its weights are fetched.
        tokens = read_tokens(args.model, args.text, args.tokens)
        results = measure(args.model, tokens, args.context, args.formats, args.device)
        print(report(results))
        program.record(**results)


if __name__ == "__main__":
    main()
