"""A layer as a torch module: its `state_dict`, and what `to` does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_ep.core.caller import warn_caller
from moe_ep.core.calls import await_current_stream
from moe_ep.core.torch_support import Module, torch
from moe_ep.errors import MoEEpConfigError
from moe_ep.modes.balancing import Balancing
from moe_ep.tensors import Tensor

_LAYOUT, _PLACEMENT, _EXPERT = "layout", "placement", "experts."


class ModuleState(Balancing, Module):
    """`state_dict()` copies this rank's packed experts to the CPU, each under its id.

    Attributes:
        persistent_weights: Whether the `state_dict` of a module that holds the layer has them too.
            They differ between ranks and are large, so by default it does not, and warns of that.
    """

    persistent_weights: bool | None = None

    @property
    def placement(self) -> Tensor:
        """int32 [W, slots] on the CPU: the expert in each slot of each rank, or -1."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """What the layer runs."""
        raise NotImplementedError

    def _fixed_device(self) -> str | None:
        """None while the layer has no memory on any device."""
        raise NotImplementedError

    def _has_state(self, method: str, prefix: str) -> bool:
        if prefix and not self.persistent_weights:
            return False
        self._connection(method)
        return bool(self.describe().get("packed_weight_bytes"))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Tracers and other tools ask with keep_vars, and save nothing.
        is_unasked = prefix and self.persistent_weights is None and not keep_vars
        if is_unasked and self._fixed_device() and self.describe().get("packed_weight_bytes"):
            warn_caller(
                "The state_dict lacks the experts of the model's moe_ep layers. Set each layer's "
                "persistent_weights to True to save them, or to False if they are kept elsewhere."
            )
        if not self._has_state("state_dict", prefix):
            return
        core, own = self._experts_for("state_dict")
        layout, experts = core.save_weights(own.stream)
        destination[prefix + _LAYOUT] = torch.tensor(list(layout.encode()), dtype=torch.uint8)
        destination[prefix + _PLACEMENT] = self.placement
        for expert, packed in experts.items():
            destination[f"{prefix}{_EXPERT}{expert}"] = torch.from_dlpack(packed)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        *others: Any,
    ) -> None:
        """`state` is torch's own shallow copy, and the keys left in it count as unexpected."""
        start = prefix + _EXPERT
        keys = [key for key in state if key.startswith(start) and key[len(start) :].isdecimal()]
        if keys or prefix + _LAYOUT in state:
            state.pop(prefix + _PLACEMENT, None)
            layout = _layout_text(prefix + _LAYOUT, state.pop(prefix + _LAYOUT, None))
            core, own = self._experts_for("load_state_dict")
            await_current_stream(own.gpu)
            experts = {int(key[len(start) :]): state.pop(key) for key in keys}
            core.load_weights(layout, experts, own.stream)
        elif strict and self._has_state("load_state_dict", prefix):
            missing.append(prefix + _LAYOUT)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *others)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Casts leave the packed weights alone, as they do an integer buffer."""
        if (device := self._fixed_device()) is not None:
            target = str(fn(torch.empty(0, dtype=torch.uint8, device=device)).device)
            if target != device:
                raise MoEEpConfigError(
                    f"The layer is on {device}, and cannot move to {target}. Build it from weights "
                    "on that device, or move only the model's other modules."
                )
        return super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]


def _layout_text(key: str, saved: Any) -> str:
    if isinstance(saved, torch.Tensor) and saved.dtype == torch.uint8 and saved.dim() == 1:
        return bytes(saved.tolist()).decode(errors="replace")
    raise MoEEpConfigError(
        f"{key} is {'missing' if saved is None else 'not a vector of uint8'}; pass all the entries "
        "that the layer's state_dict gave, unchanged."
    )
