"""Runs several ranks as threads of this process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar, cast

from moe_ep import _core
from moe_ep.config import BootstrapConfig, require_integer
from moe_ep.core.launcher import resolve_device
from moe_ep.core.torch_support import HAVE_TORCH, torch
from moe_ep.errors import MoEEpConfigError, MoEEpTransportError

Result = TypeVar("Result")

_MAX_RANKS = 256


def run_ranks(
    fn: Callable[[BootstrapConfig], Result], world_size: int, device: Any = "cpu"
) -> list[Result]:
    """Calls `fn(bootstrap)` on one thread per rank and returns the results in rank order.

    On a GPU each rank has a stream of its own, as torch's current stream, and its share of the SMs.
    The ranks start after the work queued so far, and their work has finished on return. If ranks
    raise, this raises the first error that is not an echo of another, once all have ended.

    Args:
        fn: One rank's work.
        world_size: The number of ranks.
        device: "cpu", "cuda", "cuda:1" or a torch.device; or a list with a device for each rank.
    """
    gpus = _gpus_of_ranks(device, world_size)
    places = _core.Bootstrap.for_threads(gpus)
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    ended = threading.Semaphore(0)

    def run(rank: int) -> None:
        place, gpu = places[rank], gpus[rank]
        # The place travels as the store, so that it survives dataclasses.replace.
        config = BootstrapConfig(world_size, rank, tcp_store=cast(Any, place), device=gpu)
        try:
            place.enter()
            with _torch_stream(place.stream, gpu):
                results[rank] = fn(config)
            place.leave(failed=False)
        except BaseException as error:
            errors.append(error)
            place.leave(failed=True)
        finally:
            ended.release()

    threads = [threading.Thread(target=run, args=(r,), name=f"rank {r}") for r in range(world_size)]
    try:
        for thread in threads:
            thread.start()
        # Before Python 3.13, an interrupted join marks its thread as ended. The interpreter would
        # then exit under the running rank, which aborts the process.
        for _ in threads:
            ended.acquire()
        for thread in threads:
            thread.join()
    except BaseException:  # Ctrl-C reaches only this thread. The ranks must stop waiting too.
        places[0].interrupt()
        raise
    if errors:
        try:
            raise min(errors, key=_is_echo)
        finally:
            errors.clear()  # Their tracebacks hold the ranks' layers, in a cycle with this list.
    return [results[rank] for rank in range(world_size)]


def _is_echo(error: BaseException) -> bool:
    return isinstance(error, MoEEpTransportError) and error.code_name == _core.PEER_FAILED


def _torch_stream(stream: int, gpu: int | None) -> Any:
    if gpu is None or not HAVE_TORCH:
        return nullcontext()
    torch.cuda.set_device(gpu)
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, gpu))


def _gpus_of_ranks(device: Any, world_size: int) -> list[int | None]:
    require_integer("world_size", world_size, 1)
    if world_size > _MAX_RANKS:
        raise MoEEpConfigError(f"world_size is {world_size}; pass at most {_MAX_RANKS}.")
    if isinstance(device, str) or not isinstance(device, Sequence):
        return [_gpu_index(device)] * world_size
    if len(device) != world_size:
        raise MoEEpConfigError(
            f"device lists {len(device)} devices, but world_size is {world_size}; "
            "pass one device, or one for each rank."
        )
    return [_gpu_index(entry) for entry in device]


def _gpu_index(device: Any) -> int | None:
    kind, colon, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not (index.isdecimal() and len(index) < 5)):
        raise MoEEpConfigError(f'device is {device!r}; pass "cpu", "cuda" or "cuda:INDEX".')
    if kind == "cpu":
        return None
    if index:
        return int(index)
    return (resolve_device("cuda").index or 0) if HAVE_TORCH else 0
