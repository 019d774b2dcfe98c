"""c10d stores: the one that a launcher's ranks share, and the adapter that the core calls."""

from __future__ import annotations

import hashlib
import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_ep.core.launcher import Launcher, integer_variable
from moe_ep.core.torch_support import require_torch, torch
from moe_ep.errors import MoEEpConfigError, MoEEpTransportError

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_LOOPBACK = "127.0.0.1"
_JOB_VARIABLES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID")

# Kept until the process ends: rank 0 may be serving the store to its peers.
_launcher_stores: dict[Launcher, Store] = {}


@contextmanager
def _as_transport_error(function: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise MoEEpTransportError(function, 1, f"{reason}. {remedy}", "STORE_FAILED") from error


class StoreCallbacks:
    """A c10d store as the core uses it. Neither call waits for a peer: the core keeps deadlines."""

    _REMEDY = "Keep the process that serves the store alive until every rank has built its layers."

    def __init__(self, store: Store) -> None:
        if not all(hasattr(store, method) for method in ("set", "get", "check")):
            kind = type(store).__name__
            raise MoEEpConfigError(f"tcp_store is a {kind}; pass a torch.distributed.Store.")
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        """Replaces any earlier value."""
        with _as_transport_error("Store.set", self._REMEDY):
            self._store.set(key, value)  # type: ignore[arg-type]  # c10d takes bytes too

    def get(self, key: str) -> bytes | None:
        """None while the key is not set."""
        with _as_transport_error("Store.get", self._REMEDY):
            return self._store.get(key) if self._store.check([key]) else None


def has_master_address() -> bool:
    """Whether the environment says where the job's TCP store is."""
    return bool(os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"))


def launcher_store(launcher: Launcher, timeout_s: float) -> Store:
    """The store at MASTER_ADDR and MASTER_PORT; without those, a file on this machine."""
    if launcher not in _launcher_stores:
        require_torch(f"Meeting the ranks of {launcher.name}")
        store = _tcp_store(launcher, timeout_s) if has_master_address() else _file_store(launcher)
        # torchrun's store outlives the workers that it restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        _launcher_stores[launcher] = torch.distributed.PrefixStore(f"attempt_{attempt}", store)
    return _launcher_stores[launcher]


def _tcp_store(launcher: Launcher, timeout_s: float) -> Any:
    host, port = os.environ["MASTER_ADDR"], integer_variable("MASTER_PORT")
    serves = launcher.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    remedy = f"Check MASTER_ADDR ({host}) and MASTER_PORT ({port}), and that rank 0 is running."
    with _as_transport_error("TCPStore", remedy):
        listener = None
        if serves and host in ("localhost", _LOOPBACK):  # c10d would listen on every interface.
            listener = socket.create_server((_LOOPBACK, port)).detach()
        return torch.distributed.TCPStore(
            host,
            port,
            is_master=serves,
            timeout=timedelta(seconds=timeout_s),
            wait_for_workers=False,
            multi_tenant=True,  # A later init_process_group shares the server.
            master_listen_fd=listener,
        )


def _file_store(launcher: Launcher) -> Any:
    folder = Path(tempfile.gettempdir()) / f"moe_ep-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise MoEEpConfigError(
            f"{folder} is not private to this user; remove it, or set MASTER_ADDR and MASTER_PORT."
        )
    # A node's ranks are children of one daemon, which names the job where no variable does.
    job = [os.environ[name] for name in _JOB_VARIABLES if name in os.environ]
    name = hashlib.sha256(repr(job or os.getppid()).encode()).hexdigest()[:16]
    # The last rank to close the store removes its file.
    return torch.distributed.FileStore(str(folder / name), launcher.world_size)
