"""Raises a layer's recorded errors from the replays of a CUDA graph that holds its calls.

A replay runs none of our Python, and the frameworks' users hold no layer to check.
"""

from __future__ import annotations

import threading
from functools import cache, wraps
from typing import Any

import torch

from moe_ep.modes.mega_layer import MoEEpMegaLayer
from moe_ep.tensors import Tensor

_capture = threading.local()


class WatchedLayer(MoEEpMegaLayer):
    """A graph that captures it keeps it alive, and polls it after each replay."""

    companions: tuple[object, ...] = ()
    """What else such a graph reads, and so must live as long."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        _watch_graphs()

    def count_refusal(self) -> None:
        """For a call that the adapter refused before it reached the layer."""
        with self._turn:
            self._count_refusal()

    def launch_early(self, early: bool) -> None:
        """Whether the launch of a lone rank's short call overlaps the end of its router's."""
        self._packed("launch_early").core.launch_early(early)

    def _forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        if (layers := getattr(_capture, "layers", None)) is not None:
            layers.add(self)
        return super()._forward(*arguments, **keywords)


@cache
def _watch_graphs() -> None:
    kind: Any = torch.cuda.CUDAGraph
    begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay

    @wraps(begin)
    def begin_and_watch(graph: Any, *arguments: Any, **keywords: Any) -> None:
        begin(graph, *arguments, **keywords)
        graph._moe_ep_layers = _capture.layers = set()

    @wraps(end)
    def end_watching(graph: Any) -> None:
        _capture.layers = None
        end(graph)

    @wraps(replay)
    def replay_and_poll(graph: Any) -> None:
        replay(graph)  # First, so that a rank which raises has made its collective calls.
        for layer in getattr(graph, "_moe_ep_layers", ()):
            layer.raise_recorded_errors()

    kind.capture_begin, kind.capture_end = begin_and_watch, end_watching
    kind.replay = replay_and_poll
