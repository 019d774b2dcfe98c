"""The methods by which a fleet goes on without a failed rank."""

from __future__ import annotations

from collections.abc import Sequence

from moe_ep.errors import MoEEpFaultToleranceUnsupportedError
from moe_ep.tensors import Tensor


class FaultTolerance:
    """The defaults of a fleet that masks no ranks, as the built-in ones: every method raises.

    A mask is int32 [W], with 1 for a rank that is alive.
    """

    @property
    def supports_fault_tolerance(self) -> bool:
        """Whether a peer that times out is masked, so that later calls go on without it."""
        return False

    @property
    def active_mask_epoch(self) -> int:
        """How often the mask has changed."""
        return 0

    def query_fault(self) -> bool:
        """Whether a rank was masked since the last `clear_faults`."""
        raise self._unsupported("query_fault")

    def query_active_mask(self, out: Tensor | None = None) -> Tensor:
        """This rank's view of the mask."""
        raise self._unsupported("query_active_mask")

    def set_active_mask(self, mask: Sequence[int] | Tensor) -> None:
        """Replaces this rank's view of the mask."""
        raise self._unsupported("set_active_mask")

    def clear_faults(self, *, readmit: bool = False) -> None:
        """Re-arms `query_fault`. `readmit` is collective, and unmasks every rank."""
        raise self._unsupported("clear_faults")

    def reconcile_active_mask(self, *, timeout_s: float | None = None) -> Tensor:
        """Agrees on one mask with the ranks that are alive, and applies it."""
        raise self._unsupported("reconcile_active_mask")

    def _unsupported(self, method: str) -> MoEEpFaultToleranceUnsupportedError:
        return MoEEpFaultToleranceUnsupportedError(
            f"{method} needs FleetAlgoKnobFaultTolerance and a transport that masks failed ranks, "
            "but this fleet's supports_fault_tolerance is False. After a timeout, call "
            "update_topology on the ranks that remain."
        )
