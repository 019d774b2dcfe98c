"""What all layers share: their place in torch, their guards, and the way back into step."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NoReturn

from moe_ep import _core
from moe_ep.core.calls import on_stream
from moe_ep.core.comm.fault_tolerance import FaultTolerance
from moe_ep.core.conversion import Conversion
from moe_ep.core.custom_op import call_operator, register_layer
from moe_ep.core.torch_support import HAVE_TORCH, torch
from moe_ep.errors import MoEEpConfigError, MoEEpRoutingError, MoEEpTransportError
from moe_ep.modes.state import ModuleState
from moe_ep.tensors import MoEEpTensors, Tensor

if HAVE_TORCH:
    _is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled
    _is_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack
    _has_function_mode = torch._C._is_torch_function_mode_enabled


def needs_operator(t: MoEEpTensors) -> bool:
    """Whether torch must see the call. Otherwise it skips the dispatcher, which is slow."""
    if not HAVE_TORCH or not isinstance(t, MoEEpTensors):
        return False
    if _is_compiling():
        return True
    if _is_tracing() or _dispatch_modes() or (_has_function_mode() and _is_pre_dispatching()):
        return isinstance(t.hidden_states, torch.Tensor)
    return _is_grad_enabled() and (
        getattr(t.hidden_states, "requires_grad", False)
        or getattr(t.topk_weights, "requires_grad", False)
    )


def _is_pre_dispatching() -> bool:
    """`make_fx(pre_dispatch=True)` keeps its mode off the usual stack."""
    return bool(torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch))


_LAYERS = _core.MegaLayer, _core.SplitLayer
_IN_TURN = (
    "check",
    "destroy",
    "expert_load",
    "move_weights_into",
    "raise_recorded_errors",
    "read_weights",
    "rebalance",
    "resynchronize",
    "set_placement",
    "update_shared_expert",
    "update_topology",
    "update_weights",
)


def _forked(method: str) -> MoEEpConfigError:
    return MoEEpConfigError(
        f"{method} was called in a forked process, on a layer of its parent, whose buffers the two "
        "would share; build a new layer in this process."
    )


def _in_turn(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps other threads out of the layer, and refuses a forked process."""

    @wraps(method)
    def guarded(self: LayerBase, *args: Any, **kwargs: Any) -> Any:
        if self._fork_depth != _core.fork_depth():
            raise _forked(method.__name__)
        with self._turn:
            return method(self, *args, **kwargs)

    return guarded


class LayerBase(ModuleState, FaultTolerance):
    """A subclass implements `_run`, `_connection`, `_masking` and `_held_experts`, and sets
    `_hidden_size`. Threads take turns at `forward` and at the methods that `_IN_TURN` names.
    """

    _hidden_size: int

    _launch_directly: Callable[[MoEEpTensors], Tensor] | None = None
    """Takes the place of `_run` where the core needs none of a plug-in's steps."""

    _conversion: Conversion | None = None
    """Set for the built-in kernels. A plug-in gets its batches as they are given."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in _IN_TURN:
            if (method := getattr(cls, name, None)) and not hasattr(method, "__wrapped__"):
                setattr(cls, name, _in_turn(method))

    def __init__(self) -> None:
        super().__init__()
        self._turn, self._fork_depth = threading.RLock(), _core.fork_depth()
        self._number = register_layer(self)

    def forward(self, t: MoEEpTensors, *_refused: NoReturn) -> Tensor:
        """The experts' weighted sum for each token, as a new [T, H] tensor. Collective."""
        if _refused:
            return self._forward((t, *_refused))
        if needs_operator(t):
            return call_operator(self._number, t, self._hidden_size)
        return self._forward(t)

    def check(self) -> None:
        """Waits for queued calls, and for the stream, and raises what the device recorded.

        Raises:
            MoEEpTransportError: A peer stayed silent past the deadline, or called another layer.
                Later calls raise too, until `resynchronize`.
            MoEEpRoutingError: An expert id was out of range, and its token is NaN. Raised once.
        """
        if (own := self._connection("check")) and own.core:
            own.core.check(own.stream)

    def raise_recorded_errors(self) -> None:
        """As `check`, but without waiting: it sees the calls and replays that have run by now.

        It reads only host memory, so it can follow every replay of a graph.
        """
        if (own := self._connection("raise_recorded_errors")) and isinstance(own.core, _LAYERS):
            own.core.raise_recorded_errors()

    def resynchronize(self) -> None:
        """Puts the ranks in step again, after an error on any of them.

        Collective over all ranks, masked ones too, which it unmasks. It serves every layer of the
        same sizes, and their weights and graphs stay valid. A peer that makes another call instead
        gets a `MoEEpTransportError` at once, and can then call this.
        """
        if own := self._connection("resynchronize"):
            own.resynchronize()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} cannot be pickled or copied, as it is one rank's part of a "
            "group. Save or copy its weights, and build another layer from them."
        )

    def _forward(self, t: Any, wants_view: bool = False) -> Tensor:
        """Every call passes here, traced or not. A refusal is counted, so that peers notice it."""
        if self._fork_depth != _core.fork_depth():
            raise _forked("forward")
        with self._turn:
            try:
                if not isinstance(t, MoEEpTensors):
                    kind = f"{len(t)} values" if type(t) is tuple else f"a {type(t).__name__}"
                    raise TypeError(
                        f"The layer was given {kind}; pass a MoEEpTensors, as in "
                        "layer(MoEEpTensors(hidden_states, topk_ids, topk_weights))."
                    )
                if self._conversion and self._conversion.is_needed(t):
                    return self._run_converted(self._conversion, t)
                if self._launch_directly is None or wants_view:
                    return self._run(t, wants_view)
                return self._launch_directly(t)
            except (MoEEpRoutingError, MoEEpTransportError):
                raise
            except Exception:
                self._count_refusal()
                raise

    def _run_converted(self, conversion: Conversion, t: MoEEpTensors) -> Tensor:
        own = self._connection("forward")
        assert own is not None
        with on_stream(own.own_stream, own.gpu):
            return conversion.run(self._launch_directly or partial(self._run, wants_view=False), t)

    def _run(self, t: MoEEpTensors, wants_view: bool) -> Tensor:
        raise NotImplementedError

    def _count_refusal(self) -> None:
        try:
            if (own := self._connection("forward")) and isinstance(own.core, _LAYERS):
                own.core.count_refusal(own.stream)
        except MoEEpConfigError:
            pass  # The layer is destroyed, or this thread is within one of its calls.
