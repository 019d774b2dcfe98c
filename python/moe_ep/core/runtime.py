"""Starts what a kernel asks for, and stops it with its last user. The built-in ones ask nothing."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from moe_ep import _core
from moe_ep.config import BootstrapConfig
from moe_ep.core.bootstrap_utils import bootstrap_comm_group, no_rendezvous
from moe_ep.core.calls import require_gpu
from moe_ep.core.launcher import detect_launcher, distribution_disabled, resolve_device
from moe_ep.core.stores import launcher_store
from moe_ep.core.torch_support import HAVE_TORCH, has_process_group, require_torch, torch
from moe_ep.core.validation.common import validate_bootstrap_world_size
from moe_ep.errors import MoEEpConfigError, MoEEpNotBuiltError

TORCH_DIST = "torch_dist"
NVSHMEM = "nvshmem"

_STORE_TIMEOUT_S = 300.0
_NVSHMEM_IS_INITIALIZED = 2  # Of nvshmemx_init_status; the higher values are running too.

_lock = threading.Lock()
_open_handles: set[MoEEpRuntimeHandle] = set()
_stops: dict[str, Callable[[], None]] = {}  # Of what this module started, in that order.


@dataclass(eq=False)
class MoEEpRuntimeHandle:
    """One user's hold on the runtime."""

    requirements: frozenset[str]


def default_gpu(bootstrap: BootstrapConfig) -> int | None:
    """The bootstrap's GPU, else the one that "cuda" means on this rank."""
    if bootstrap.device is not None:
        return bootstrap.device
    if not (HAVE_TORCH and _core.WITH_CUDA and torch.cuda.is_available()):
        return None
    return resolve_device("cuda").index


def ensure_moe_ep_cuda_device(bootstrap: BootstrapConfig) -> None:
    """Makes `device`, else the local rank's GPU, torch's current one. Does nothing without one."""
    if not (HAVE_TORCH and torch.cuda.is_available()) or (gpu := default_gpu(bootstrap)) is None:
        return
    require_gpu(gpu)
    if bootstrap.device is None and (launcher := detect_launcher()) is not None:
        gpu = launcher.local_rank % torch.cuda.device_count()
    torch.cuda.set_device(gpu)


def _enter_default_gpu(bootstrap: BootstrapConfig) -> None:
    ensure_moe_ep_cuda_device(replace(bootstrap, device=default_gpu(bootstrap)))


def can_start_runtime(bootstrap: BootstrapConfig) -> bool:
    """False for ranks that are threads, which have no process group, and for a lone process."""
    if not HAVE_TORCH or isinstance(bootstrap.tcp_store, _core.Bootstrap):
        return False
    reachable = has_process_group() or bootstrap.tcp_store is not None or detect_launcher()
    return bootstrap.world_size == 1 or bool(reachable)


def bootstrap_moe_ep_runtime(
    bootstrap: BootstrapConfig, requirements: Iterable[str]
) -> MoEEpRuntimeHandle:
    """Starts those of "torch_dist" and "nvshmem" that are asked for and not running. Collective."""
    handle = MoEEpRuntimeHandle(frozenset(requirements))
    if unknown := handle.requirements - {TORCH_DIST, NVSHMEM}:
        raise MoEEpConfigError(
            f"requirements holds {sorted(unknown)}; the choices are: {TORCH_DIST}, {NVSHMEM}."
        )
    if not handle.requirements or distribution_disabled():
        return handle
    require_torch("A process group")
    with _lock:
        _open_handles.add(handle)
    try:
        if not has_process_group():
            _start_process_group(bootstrap)
        validate_bootstrap_world_size(bootstrap)
        if NVSHMEM in handle.requirements and NVSHMEM not in _stops:
            _start_nvshmem(bootstrap)
    except Exception:
        finalize_moe_ep_runtime(handle)
        raise
    return handle


def finalize_moe_ep_runtime(handle: MoEEpRuntimeHandle | None) -> None:
    """Gives up a hold; repeatable. The last one stops what `bootstrap_moe_ep_runtime` started."""
    with _lock:
        if handle is None or handle not in _open_handles:
            return
        _open_handles.remove(handle)
        while _stops and not _open_handles:
            _stops.popitem()[1]()


def _start_process_group(bootstrap: BootstrapConfig) -> None:
    if not can_start_runtime(bootstrap):
        raise no_rendezvous(bootstrap)
    dist, launcher = torch.distributed, detect_launcher()
    if bootstrap.tcp_store is None and launcher is not None:
        # A job's group stays to its end: its ranks need not agree on when they last use it.
        _enter_default_gpu(bootstrap)
        store = dist.PrefixStore("runtime", launcher_store(launcher, _STORE_TIMEOUT_S))
        _init_process_group(store, launcher.rank, launcher.world_size)
        if not torch.cuda.is_available():
            # A gloo thread that frees a tensor while Python exits aborts the process. NCCL's
            # group is left alone, since destroying it waits for any graph that holds it.
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        return
    store = dist.HashStore() if bootstrap.tcp_store is None else bootstrap.tcp_store
    _init_process_group(store, bootstrap.rank, bootstrap.world_size)
    group = dist.group.WORLD
    _stops[TORCH_DIST] = lambda: dist.destroy_process_group() if dist.group.WORLD is group else None


def _init_process_group(store: Any, rank: int, world_size: int) -> None:
    # gloo always listens, and takes the interface only from the environment.
    on_loopback = world_size == 1 and "GLOO_SOCKET_IFNAME" not in os.environ
    if on_loopback:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    finally:
        if on_loopback:
            del os.environ["GLOO_SOCKET_IFNAME"]


def _start_nvshmem(bootstrap: BootstrapConfig) -> None:
    try:
        nvshmem, cuda = import_module("nvshmem.core"), import_module("cuda.core")
    except ImportError as error:
        raise MoEEpNotBuiltError(
            f"The kernel requires NVSHMEM, but {error.name} is missing; "
            "run `pip install nvshmem4py-cu13`."
        ) from error
    unique_id = nvshmem.get_unique_id(empty=True)  # Loads the library.
    if int(nvshmem.init_status()) >= _NVSHMEM_IS_INITIALIZED:
        return
    if bootstrap.rank == 0:
        unique_id = nvshmem.get_unique_id()
    _enter_default_gpu(bootstrap)
    id_bytes = torch.from_numpy(unique_id._data.view("uint8"))
    sent = id_bytes.cuda()
    torch.distributed.broadcast(sent, group=bootstrap_comm_group(bootstrap), group_src=0)
    id_bytes.copy_(sent)
    device = cuda.Device(torch.cuda.current_device())
    device.set_current()
    place = {"rank": bootstrap.rank, "nranks": bootstrap.world_size}
    nvshmem.init(device=device, uid=unique_id, initializer_method="uid", **place)
    _stops[NVSHMEM] = nvshmem.finalize
