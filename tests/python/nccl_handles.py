"""NCCL communicators that belong to no process group."""

import ctypes

from moe_ep import _core


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def make_communicator(store, name, rank, ranks):
    """An `ncclComm_t` on the current GPU, as an integer. Its id travels under `name`."""
    nccl = ctypes.CDLL(_core.probe(_core.Library.NCCL)[1].partition(" in ")[2])
    if rank == 0:
        made = UniqueId()
        assert nccl.ncclGetUniqueId(ctypes.byref(made)) == 0
        store.set(name, bytes(made))
    comm, shared = ctypes.c_void_p(), UniqueId.from_buffer_copy(store.get(name))
    assert nccl.ncclCommInitRank(ctypes.byref(comm), ranks, shared, rank) == 0
    return comm.value
