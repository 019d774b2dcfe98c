"""The layer whose forward is one kernel launch per rank."""

from __future__ import annotations

import warnings
from contextlib import nullcontext
from dataclasses import replace
from numbers import Real
from typing import Any

from moe_ep import _core
from moe_ep.config import BootstrapConfig, FleetParams
from moe_ep.core.bootstrap_utils import find_meeting_place, no_meeting_place
from moe_ep.core.torch_support import HAVE_TORCH, Module, current_stream, require_torch, torch
from moe_ep.core.validation.common import require_type, validate_inputs, validate_mega_config
from moe_ep.errors import MoEEpConfigError
from moe_ep.modes.config import AutoMegaMoeConfig, MegaConfig
from moe_ep.tensors import MoEEpTensors, Tensor
from moe_ep.weights import MoEWeightPack

# Processes reach construction seconds apart, so a deadline meant for kernels is too short there.
_MIN_MEETING_TIMEOUT_S = 10.0
_MAX_MEETING_TIMEOUT_S = 86400.0
_TOKEN_ALIGNMENT = 16
_EXTRAS = ("scales", "fc1_alpha", "fc2_alpha", "fc1_norm_const")


class MoEEpMegaLayer(Module):
    """One rank's part of a fused layer, for inference. It keeps its own copy of the weights.

    Every rank builds its layers, and calls them, in the same order. Construction is collective: if
    one rank's arguments are bad, or differ from the others', every rank raises. Where the ranks
    have no way to meet yet, the layer connects on its first `forward` or `warmup`.
    """

    supports_output_view = False

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        fleet_params: FleetParams,
        weights: MoEWeightPack,
        backend: MegaConfig,
    ) -> None:
        super().__init__()
        require_type("bootstrap", bootstrap, BootstrapConfig)
        self._bootstrap = bootstrap
        self._stream = int(bootstrap.stream)
        self._timeout_s = _meeting_timeout(backend)
        self._gpu: int | None = None
        place = find_meeting_place(bootstrap, self._timeout_s)
        self._must_connect = place is None
        try:
            kernel = validate_mega_config(fleet_params, backend, bootstrap.world_size)
            require_type("weights", weights, MoEWeightPack)
            self._gpu = _choose_gpu(bootstrap, weights)
            rank = self._at(place or _core.Bootstrap())
        except Exception as error:
            if place is not None:
                _core.MegaLayer.abandon(self._at(place), str(error))
            raise
        # From here on, the core tells the other ranks of a failure.
        self._layer = _core.MegaLayer(
            rank, fleet_params, weights, kernel, connect=not self._must_connect
        )
        self._hidden_size = int(fleet_params.token_hidden_size)
        self._top_k = int(kernel.top_k)
        self._takes_codes = not backend.quantize_input
        if warning := self.describe()["warning"]:
            warnings.warn(warning, UserWarning, stacklevel=2)

    def forward(self, t: MoEEpTensors, *, return_workspace_view: bool = False) -> Tensor:
        """The experts' weighted sum for each token, as a new bf16 [T, H] tensor. Collective.

        On the GPU it only queues work, on torch's current stream unless the bootstrap names
        another, and can be captured in a CUDA graph. `check` raises what the device recorded.
        """
        validate_inputs(t)
        if return_workspace_view:
            raise MoEEpConfigError(
                "return_workspace_view is True, but this layer's supports_output_view is False; "
                "leave it out to get a new tensor."
            )
        if self._must_connect:
            self._connect()
        stream = current_stream(self._gpu)
        if self._stream in (0, stream):
            return self._launch(t, stream)
        with self._on_own_stream():
            return self._launch(t, self._stream)

    def warmup(self, t: MoEEpTensors | None = None) -> None:
        """Connects, runs one call (on no tokens without `t`) and checks it. Collective."""
        self._refuse_capture("warmup")
        if t is None:
            if self._takes_codes:
                raise MoEEpConfigError(
                    "t is None, but quantize_input is False; pass warmup a pre-quantised batch."
                )
            require_torch("warmup")
            device = "cpu" if self._gpu is None else f"cuda:{self._gpu}"
            t = MoEEpTensors(
                torch.empty(0, self._hidden_size, dtype=torch.bfloat16, device=device),
                torch.empty(0, self._top_k, dtype=torch.int32, device=device),
                torch.empty(0, self._top_k, dtype=torch.float32, device=device),
            )
        self.forward(t)
        self.check()

    def check(self) -> None:
        """Waits for queued calls, and for the stream, and raises what the device recorded.

        Raises:
            MoEEpTransportError: A peer stayed silent past the deadline. Later calls raise too.
            MoEEpConfigError: An expert id was out of range, and was skipped. Raised once.
        """
        self._layer.check(self._stream or current_stream(self._gpu))

    def describe(self) -> dict[str, Any]:
        """The kernel that runs, its formats, its memory, and any change to the weights' values."""
        return self._layer.describe()

    def destroy(self) -> None:
        """Waits for queued calls and frees the layer's memory. Not collective; repeatable."""
        self._refuse_capture("destroy")
        self._must_connect = False
        self._layer.destroy()

    def _launch(self, t: MoEEpTensors, stream: int) -> Tensor:
        x = t.hidden_states
        if not (HAVE_TORCH and isinstance(x, torch.Tensor)):
            raise MoEEpConfigError(
                f"hidden_states is a {type(x).__name__}; pass a torch tensor. "
                "torch.from_dlpack makes one from another library's tensor without a copy."
            )
        x = _dense(x, _TOKEN_ALIGNMENT)
        if self._takes_codes:
            y = x.new_empty((*x.shape[:1], self._hidden_size), dtype=torch.bfloat16)
        else:
            y = torch.empty_like(x)
        extras = None
        if not (t.scales is t.fc1_alpha is t.fc2_alpha is t.fc1_norm_const is None):
            extras = replace(t, **{name: _dense(getattr(t, name)) for name in _EXTRAS})
        self._layer.forward(x, _dense(t.topk_ids), _dense(t.topk_weights), y, stream, extras)
        return y

    def _connect(self) -> None:
        place = find_meeting_place(self._bootstrap, self._timeout_s, last_chance=True)
        if place is None:
            raise no_meeting_place(self._bootstrap)
        self._layer.connect(self._at(place))
        self._must_connect = False

    def _at(self, place: _core.Bootstrap) -> _core.Bootstrap:
        # The weights were made on the current stream, so that is the one to read them on.
        return place.for_rank(self._bootstrap, current_stream(self._gpu), self._timeout_s)

    def _on_own_stream(self) -> Any:
        """Makes torch allocate the output, and copy inputs, on the bootstrap's stream."""
        if self._gpu is None or not HAVE_TORCH:
            return nullcontext()
        return torch.cuda.stream(torch.cuda.ExternalStream(self._stream, self._gpu))

    def _refuse_capture(self, action: str) -> None:
        if self._gpu is not None and HAVE_TORCH and torch.cuda.is_current_stream_capturing():
            raise MoEEpConfigError(
                f"{action} cannot be captured in a CUDA graph. Build the layer and call warmup() "
                "before the capture, and capture only forward."
            )


def _choose_gpu(bootstrap: BootstrapConfig, weights: MoEWeightPack) -> int | None:
    source = _core.gpu_of(weights)
    if source is None or bootstrap.device is None or bootstrap.device == source:
        return source
    if HAVE_TORCH:
        if bootstrap.device >= (count := torch.cuda.device_count()):
            raise MoEEpConfigError(
                f"device is {bootstrap.device}; pass a GPU's index below {count}."
            )
        torch.cuda.current_stream(source).synchronize()  # The core reads them on another stream.
    return int(bootstrap.device)


def _dense(tensor: Tensor, alignment: int = 1) -> Tensor:
    """The tensor, or a copy without gaps. The core refuses what is no strided tensor."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
        return tensor
    tensor = tensor.contiguous()
    return tensor.clone() if alignment > 1 and tensor.data_ptr() % alignment else tensor


def _meeting_timeout(backend: object) -> float:
    """Takes any `backend`: a rank with a bad one must still reach its peers to tell them."""
    kernel = getattr(backend, "megakernel", None)
    timeout_s = getattr(
        kernel, "init_timeout_s", getattr(kernel, "timeout_s", AutoMegaMoeConfig.timeout_s)
    )
    if isinstance(timeout_s, Real) and float(timeout_s) > _MIN_MEETING_TIMEOUT_S:
        return min(float(timeout_s), _MAX_MEETING_TIMEOUT_S)
    return _MIN_MEETING_TIMEOUT_S
