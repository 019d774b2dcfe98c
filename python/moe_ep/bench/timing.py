"""The one timing method that the layer, the peers and the ceilings share."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

Call = Callable[[], torch.Tensor]
_Run = Callable[[int], list[float]]  # Runs so many times, and gives each time in microseconds.

MIN_REPLAYS = 10
MAX_REPLAYS = 200
_PILOT_REPLAYS = 3
FLUSH_L2_SIZES = 5
# From idle, an H100 runs a large product 8% fast for 50 ms, and settles by 0.2 s. After 0.8 s
# without a pause, it also slows by up to 25% about once a second. So every large call is timed
# after the same pause and the same untimed run.
PAUSE_S = 0.12
SETTLING_S = 0.2
MOST_UNSETTLED_TOKENS = 512
_MAX_SETTLING_REPLAYS = 500


@dataclass(frozen=True)
class Timing:
    """A median time, and what each call wrote in its last timed run."""

    us: float
    replays: int
    outputs: list[torch.Tensor]


class Timer:
    """Times calls for about `seconds` each: by graph replay on a GPU, by the clock on the CPU."""

    def __init__(self, device: torch.device, seconds: float) -> None:
        self.device = device
        self._seconds = seconds
        self._streams: list[torch.cuda.Stream] = []
        if device.type == "cuda":
            l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
            self._flush_buffer = torch.rand(FLUSH_L2_SIZES * l2_bytes // 4, device=device)

    def measure(
        self,
        calls: Sequence[Call],
        *,
        tokens: int = 0,
        replays: int | None = None,
        pilot_us: float | None = None,
        check: Callable[[], None] = lambda: None,
        forked: bool = False,
    ) -> Timing:
        """The median time of all `calls` at once, as ranks run.

        With many `tokens`, a pause comes first, and untimed replays unless `replays` is given.
        Their numbers follow from `pilot_us`, which is otherwise measured here.
        `check` raises what the device recorded, so that a stall costs a single deadline. Several
        calls start from and join one stream; `forked` charges that cost to a lone call too.
        """
        run, outputs = self._prepare(calls, forked)
        run(1)
        check()
        settles, settling = self.device.type == "cuda" and tokens > MOST_UNSETTLED_TOKENS, 0
        if replays is None:
            pilot_us = pilot_us or min(run(_PILOT_REPLAYS))
            replays = self._replays_within_time(pilot_us)
            if settles:
                settling = min(int(SETTLING_S * 1e6 / pilot_us), _MAX_SETTLING_REPLAYS)
        if settles:
            time.sleep(PAUSE_S)
        us = statistics.median(run(settling + replays)[settling:])
        check()
        return Timing(us, replays, outputs)

    def race(self, calls: Sequence[Call]) -> list[float]:
        """A rough time for each call. They take turns, so that all meet the same clock."""
        runs = [self._prepare([call], forked=False)[0] for call in calls]
        rounds = [[run(1)[0] for run in runs] for _ in range(_PILOT_REPLAYS)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def measure_in_turn(
        self, steps: Sequence[Sequence[Call]], *, check: Callable[[], None]
    ) -> list[Timing]:
        """As `measure`, for each of several steps that can only run one after the other."""
        prepared = [self._prepare(calls, forked=True) for calls in steps]

        def run_round() -> list[float]:
            return [run(1)[0] for run, _ in prepared]

        run_round()
        check()
        replays = self._replays_within_time(sum(run_round()))
        times = zip(*(run_round() for _ in range(replays)), strict=True)
        timings = [
            Timing(statistics.median(step_times), replays, outputs)
            for step_times, (_, outputs) in zip(times, prepared, strict=True)
        ]
        check()
        return timings

    def flush(self) -> None:
        """Queues a flush of L2 on the current stream. Does nothing on the CPU."""
        if self.device.type == "cuda":
            self._flush_buffer.sum()

    def _replays_within_time(self, us: float) -> int:
        return min(max(int(self._seconds * 1e6 / us), MIN_REPLAYS), MAX_REPLAYS)

    def _prepare(self, calls: Sequence[Call], forked: bool) -> tuple[_Run, list[torch.Tensor]]:
        return self._graphs(calls, forked) if self.device.type == "cuda" else _host(calls)

    def _graphs(self, calls: Sequence[Call], forked: bool) -> tuple[_Run, list[torch.Tensor]]:
        while len(self._streams) < len(calls):
            self._streams.append(torch.cuda.Stream(self.device))
        streams = self._streams[: len(calls)]
        graphs = [torch.cuda.CUDAGraph() for _ in calls]
        outputs = []
        for call, graph, stream in zip(calls, graphs, streams, strict=True):
            torch.cuda.synchronize(self.device)
            with torch.cuda.stream(stream):
                if len(calls) == 1:
                    call()  # Libraries set themselves up, per stream, on first use.
                    stream.synchronize()
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    outputs.append(call())
                finally:
                    graph.capture_end()
        main = torch.cuda.current_stream(self.device)

        def replay(start: torch.cuda.Event) -> None:
            if len(calls) == 1 and not forked:
                graphs[0].replay()
                return
            for graph, stream in zip(graphs, streams, strict=True):
                stream.wait_event(start)
                with torch.cuda.stream(stream):
                    graph.replay()
            for stream in streams:
                main.wait_stream(stream)

        def run(count: int) -> list[float]:
            events = [
                (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
                for _ in range(count)
            ]
            for output in outputs:
                output.fill_(float("nan"))  # Only what these replays write can pass the check.
            for start, end in events:
                # Reading leaves clean lines in L2; writing would leave write-backs for the timed
                # kernel. It also lets the host run ahead, so no launch delay is timed.
                for _ in range(len(calls) + forked):
                    self.flush()
                start.record(main)
                replay(start)
                end.record(main)
            main.synchronize()
            return [start.elapsed_time(end) * 1e3 for start, end in events]

        return run, outputs


def _host(calls: Sequence[Call]) -> tuple[_Run, list[torch.Tensor]]:
    outputs: list[torch.Tensor] = []

    def run(count: int) -> list[float]:
        times = []
        with ThreadPoolExecutor(len(calls)) as pool:
            for _ in range(count):
                start = time.perf_counter()
                others = [pool.submit(call) for call in calls[1:]]
                outputs[:] = [calls[0](), *(other.result() for other in others)]
                times.append((time.perf_counter() - start) * 1e6)
        return times

    return run, outputs
