"""The methods by which a layer counts its experts' load and reads and changes their weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moe_ep import _core
from moe_ep.config import require_type
from moe_ep.core.arrays import integer_tensor, integers_of
from moe_ep.core.calls import await_current_stream, refuse_capture
from moe_ep.core.comm.member import Member
from moe_ep.core.torch_support import require_torch, torch
from moe_ep.errors import MoEEpConfigError
from moe_ep.tensors import Tensor
from moe_ep.weights import Formula, MoEWeightPack

HeldExperts = tuple[_core.MegaLayer | _core.Experts, Member]
"""What holds a layer's experts, and the rank whose device and stream they use."""


class Balancing:
    """For the built-in kernels. The methods wait for queued calls, so none can be captured."""

    def update_weights(
        self, weights: MoEWeightPack, *, slots: Sequence[int] | Tensor | None = None
    ) -> None:
        """Writes the experts of `weights` to this rank's `slots`.

        Without `slots`, experts with ids go where the placement has them, and others to the first
        slots. Not collective. Captured graphs follow. The weights are converted as the first ones
        were, and a refusal changes nothing.
        """
        core, own = self._experts_for("update_weights")
        require_type("weights", weights, MoEWeightPack)
        source = _core.gpu_of(weights)
        if (chosen := _slot_list(slots)) == []:
            if (shape := list(weights.w13.shape))[:1] != [0]:
                raise MoEEpConfigError(
                    f"slots is empty, but w13 has shape {shape}; name a slot for each expert."
                )
            return
        await_current_stream(source)
        core.update_weights(self._as_at_construction(weights), chosen, own.stream)

    def read_weights(self, *, slots: Sequence[int] | Tensor | None = None) -> MoEWeightPack:
        """The weights that the layer computes with, on the CPU. Not collective.

        The pack holds the experts in `slots`, or else all of this rank's, and names them. It is in
        the layer's format, or float32 for bf16 and the MX formats; `dequantize` gives its values.
        """
        require_torch("read_weights")
        core, own = self._experts_for("read_weights")
        if (chosen := _slot_list(slots)) == []:
            raise MoEEpConfigError("slots is empty; name the slots to read, or leave it out.")
        read = core.read_weights(chosen, own.stream)
        tensors = {name: torch.from_dlpack(held) for name, held in read.pop("tensors").items()}
        return MoEWeightPack(formula=Formula(*read.pop("formula")), **tensors, **read)

    def expert_load(self, *, reset: bool = False) -> Tensor:
        """int64 [E] on the layer's device: the routes that this rank has computed for each expert.

        The count starts at construction, and again after a call with `reset`.
        """
        core, own = self._experts_for("expert_load")
        load = core.expert_load(bool(reset), own.stream)
        return integer_tensor(load, "int64", own.gpu)

    def _connection(self, method: str) -> Member | None:
        """None for a plug-in mega kernel. Raises once destroyed."""
        raise NotImplementedError

    def _held_experts(self, method: str) -> HeldExperts:
        raise NotImplementedError

    def _as_at_construction(self, weights: MoEWeightPack) -> MoEWeightPack:
        raise NotImplementedError

    def _experts_for(self, method: str) -> HeldExperts:
        core, own = self._held_experts(method)
        refuse_capture(method, own.gpu)
        return core, own


def _slot_list(slots: Any) -> list[int] | None:
    values = slots.tolist() if hasattr(slots, "tolist") else slots
    if isinstance(values, Sequence) and any(isinstance(value, bool) for value in values):
        raise MoEEpConfigError(f"slots is the mask {values}; pass the indices of the slots.")
    return None if slots is None else integers_of(values, "slots", (1,))


def no_built_in_experts(method: str, kernel: str) -> MoEEpConfigError:
    """The error for a kernel whose weights, if it has any, the core does not hold."""
    return MoEEpConfigError(
        f"{method} needs built-in experts, but the kernel is {kernel!r}; build the layer with "
        "AutoMegaMoeConfig or AutoExpertsConfig."
    )
