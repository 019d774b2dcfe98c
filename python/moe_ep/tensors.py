"""The inputs of one call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

Tensor: TypeAlias = Any
"""A torch tensor, or any other tensor that speaks DLPack."""

EXTRAS = ("scales", "fc1_alpha", "fc2_alpha", "fc1_norm_const")
"""The optional fields of `MoEEpTensors` that the mega path reads."""


@dataclass(eq=False)
class MoEEpTensors:
    """One rank's tokens and their routing.

    Attributes:
        hidden_states: bf16 [T, H], or codes for a layer without `quantize_input`.
        topk_ids: int32 or int64 [T, K], global expert ids; -1 skips the route.
        topk_weights: float32 [T, K].
        scales: The scales of pre-quantised tokens, a row for each.
        fc1_alpha: For NVFP4 activations, float32 [L] in place of the config's, for this call.
        fc2_alpha: Likewise.
        fc1_norm_const: Likewise.

    The other fields belong to the split path. A layer that has no use for a field refuses it.
    """

    hidden_states: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    scales: Tensor | None = None
    fc1_alpha: Tensor | None = None
    fc2_alpha: Tensor | None = None
    fc1_norm_const: Tensor | None = None
    recv_count: Tensor | None = None
    num_tokens_per_expert: Tensor | None = None

    @property
    def num_tokens(self) -> int:
        """T, the tokens of this call."""
        return int(self.hidden_states.shape[0])


@dataclass(eq=False)
class TensorsWithWeights(MoEEpTensors):
    """The inputs of a call that brings its own `MoEWeightPack`."""

    weights: Any = None


@dataclass(eq=False)
class TensorsWithRouter(MoEEpTensors):
    """The inputs of a call in which a `_core.BlockRouter` writes the ids and the weights."""

    router: Any = None
