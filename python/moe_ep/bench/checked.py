"""Times a forward and checks what the timed runs wrote against the reference."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from moe_ep import MoEEpTensors, MoEWeightPack
from moe_ep.bench.results import Measurement
from moe_ep.bench.timing import Timing
from moe_ep.reference import compare, reference_forward

CHECKED_TOKENS = 256
DEADLINE_S = 10.0  # Of a layer's waits. No cell comes near it unless it has stalled.


def one_line(error: BaseException) -> str:
    """An error as a table can hold it."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


class Expected:
    """The reference output for a batch, or for a sample of it that includes both its ends."""

    def __init__(self, weights: MoEWeightPack, batch: MoEEpTensors, bound: float) -> None:
        order = torch.randperm(batch.num_tokens, generator=torch.Generator().manual_seed(0))
        if batch.num_tokens > CHECKED_TOKENS:
            order[:2] = torch.tensor([0, batch.num_tokens - 1])
        self._tokens = order[:CHECKED_TOKENS].to(batch.hidden_states.device)
        inputs = (batch.hidden_states, batch.topk_ids, batch.topk_weights)
        self._output = reference_forward(weights, *(tensor[self._tokens] for tensor in inputs))
        self._bound = bound

    def judge(self, measure: Callable[[], Timing]) -> Measurement:
        """Whatever goes wrong becomes this measurement's failure, and costs no other cell."""
        try:
            timing = measure()
            output = torch.cat(timing.outputs)
            accuracy = compare(output[self._tokens], self._output)
            finite = bool(output.isfinite().all()) and math.isfinite(accuracy.worst_token)
        except Exception as error:
            return Measurement(failure=one_line(error))
        if not finite:
            return Measurement(timing.us, timing.replays, failure="the output is not finite")
        result = Measurement(timing.us, timing.replays, accuracy.overall, accuracy.worst_token)
        if not accuracy.meets(self._bound):
            result.failure = (
                f"error {accuracy.overall:.3g} (worst token {accuracy.worst_token:.3g}) is past "
                f"the bound of {self._bound:g} ({2 * self._bound:g})"
            )
        return result
