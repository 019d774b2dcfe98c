"""Traced calls, as a file of Chrome trace events that Perfetto opens."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from moe_ep import MoEEpTensors
from moe_ep.bench.results import Results
from moe_ep.core.torch_support import current_stream

VERSION = 1
EVENTS_PER_TRACK = 8192
_END = b"\n]}\n"

Span = tuple[str, int, int, int, str, int, int, int, bool]
"""Activity, start and duration in ns, cycles, phase, expert, tokens, slabs, whether cached."""
Track = tuple[int, str, bool, list[Span]]
"""Worker, role, whether it was cut short, and its spans."""


def trace_call(
    layer: Any, batch: MoEEpTensors, before_launch: Callable[[], None]
) -> tuple[torch.Tensor, list[Track]]:
    """The output and the timeline of one call of a mega layer on dense tensors. Collective."""
    x = batch.hidden_states
    y, stream = torch.empty_like(x), current_stream(x.device.index)
    tensors = (x, batch.topk_ids, batch.topk_weights, y)
    return y, layer._transformed.core.trace(*tensors, stream, EVENTS_PER_TRACK, before_launch)


class TraceFile:
    """A process for each cell. The file is whole after each, and only one is held in memory."""

    def __init__(self, path: Path, results: Results) -> None:
        self._path = path
        self._notes = results.notes
        self._cells = 0
        self._threads = 0
        metadata = {"format": "moe_ep timeline", "version": VERSION}
        metadata |= {key: getattr(results, key) for key in ("card", "commit", "date", "command")}
        head = f'{{"metadata":{json.dumps(metadata)},"displayTimeUnit":"ns","traceEvents":['
        path.write_bytes(head.encode() + _END)

    def add(self, cell: str, tracks: list[Track]) -> None:
        """Appends a cell, and notes in the results if it lost events."""
        pid = self._cells + 1
        cut = sum(cut_short for _, _, cut_short, _ in tracks)
        events = [{"ph": "M", "name": "process_name", "pid": pid, "args": {"name": cell}}]
        # Perfetto takes a thread's id to be unique in the file.
        for tid, (worker, role, cut_short, spans) in enumerate(tracks, self._threads + 1):
            name = f"worker {worker:03} {role}{' (cut short)' if cut_short else ''}"
            place = {"pid": pid, "tid": tid}
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})
            events += [_slice(span) | place for span in spans]
        text = json.dumps(events, separators=(",", ":"))[1:-1]
        with self._path.open("r+b") as file:
            file.seek(-len(_END), os.SEEK_END)
            file.write(f"{',' if self._cells else ''}\n{text}".encode() + _END)
        self._cells += 1
        self._threads += len(tracks)
        if cut:
            self._notes.append(
                f"The trace of {cell} dropped at least {cut} events: {cut} of its {len(tracks)} "
                f"tracks end after their first {EVENTS_PER_TRACK}. Trace fewer tokens."
            )


def _slice(span: Span) -> dict[str, Any]:
    activity, start_ns, duration_ns, cycles, phase, expert, tokens, slabs, cached = span
    args: dict[str, Any] = {"cycles": cycles} if cycles else {}
    if phase:
        args |= {"phase": phase, "expert": expert, "tokens": tokens, "slabs": slabs}
    if cached:
        args["cached"] = True
    return {
        "ph": "X",
        "name": activity,
        "ts": start_ns / 1e3,
        "dur": duration_ns / 1e3,
        "args": args,
    }
