"""What the frameworks' adapters share."""

from __future__ import annotations

import torch

from moe_ep.modes.mega_layer import MoEEpMegaLayer
from moe_ep.tensors import MoEEpTensors, Tensor


def forward_in_pieces(layer: MoEEpMegaLayer, t: MoEEpTensors, piece: int | None) -> Tensor:
    """The layer's result, from calls on at most `piece` tokens each. None makes one call."""
    if piece is None or t.hidden_states.shape[0] <= piece:
        return layer.forward(t)
    pieces = (x.split(piece) for x in (t.hidden_states, t.topk_ids, t.topk_weights))
    return torch.cat([layer.forward(MoEEpTensors(*part)) for part in zip(*pieces, strict=True)])
