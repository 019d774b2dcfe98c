"""FlashInfer's bf16 layer with its optional second copy of the weights, in 12 bits, for decode."""

from moe_ep.bench.peers import flashinfer
from moe_ep.bench.peers.problem import Prepare, Problem


def build(problem: Problem) -> Prepare:
    """Where the copy does not apply, FlashInfer reads the bf16 weights."""
    return flashinfer.build(problem, twelve_bit=True)
