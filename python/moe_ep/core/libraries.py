"""NCCL, NIXL and NVSHMEM: where their wheels keep them, and which transports they make usable."""

from __future__ import annotations

import os
import sys

from moe_ep import _core
from moe_ep._core import Library

_NIXL_FILES = {f"nixl-cu{n}": f".nixl_cu{n}.mesonpy.libs/libnixl_capi.so" for n in (13, 12)}
TRANSPORTS = {"peer": None, "nccl_ep": Library.NCCL, "nixl_ep": Library.NIXL}

MASKING_TRANSPORTS = ("peer", "nixl_ep")


def name_wheel_files() -> None:
    """Tells the core where the installed wheels keep their libraries. Loads none of them."""
    # The wheels for CUDA 12 and 13 share a folder, except NIXL's: there, this build's comes first.
    wheel_files: dict[Library, list[str | None]] = {
        Library.NCCL: ["nvidia/nccl/lib/libnccl.so.2"],
        Library.NIXL: [_NIXL_FILES.get(_core.package_of(Library.NIXL)), *_NIXL_FILES.values()],
        Library.NVSHMEM: ["nvidia/nvshmem/lib/libnvshmem_host.so.3"],
    }
    for library, names in wheel_files.items():
        files = (os.path.join(folder, name) for name in names if name for folder in sys.path)
        if file := next(filter(os.path.isfile, files), None):
            _core.set_library_file(library, os.path.abspath(file))


def have_nccl_ep() -> bool:
    """Whether this build can load NCCL. Running `nccl_ep` also takes a GPU."""
    return _core.probe(Library.NCCL)[0]


def have_nixl_ep() -> bool:
    """Whether this build can load NIXL."""
    return _core.probe(Library.NIXL)[0]


def available_backends() -> list[str]:
    """The transports whose library is at hand. `peer` needs none."""
    return [name for name, needs in TRANSPORTS.items() if needs is None or _core.probe(needs)[0]]
