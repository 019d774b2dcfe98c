"""The two functions through which a built-in mega kernel runs without a layer."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from moe_ep import _core
from moe_ep.backends.mega.buffer import SymmBuffer
from moe_ep.compat.table import Row, resolve_kernel
from moe_ep.config import BootstrapConfig, FleetParams, require_integer
from moe_ep.core.calls import refuse_capture
from moe_ep.core.runtime import default_gpu
from moe_ep.core.torch_support import device_name, require_torch, torch
from moe_ep.core.validation.common import even_share
from moe_ep.errors import MoEEpConfigError
from moe_ep.tensors import MoEEpTensors, Tensor

# By the activations' format: the codes' dtype, the channels of an element, the scales' dtype, and
# the channels of a scale.
_CODES = {
    "none": ("float8_e4m3fn", 1, "float32", 128),
    "fp8_e4m3": ("float8_e4m3fn", 1, "float8_e8m0fnu", 32),
    "fp8_e5m2": ("float8_e5m2", 1, "float8_e8m0fnu", 32),
    "mxfp8_e4m3": ("float8_e4m3fn", 1, "float8_e8m0fnu", 32),
    "mxfp8_e5m2": ("float8_e5m2", 1, "float8_e8m0fnu", 32),
    "nvfp4": ("uint8", 2, "float8_e4m3fn", 16),
}


class InputBuffer(SymmBuffer):
    """A workspace with room for a batch, which the caller fills before each launch.

    Attributes:
        x: [M, H] of bf16 tokens, or of their codes.
        x_sf: The scales of those codes; None for bf16 tokens.
        topk_idx: int64 [M, K], at first all -1.
        topk_weights: float32 [M, K].
    """

    def __init__(
        self,
        row: Row,
        config: Any,
        bootstrap: BootstrapConfig,
        fleet_params: FleetParams,
        device: Any,
        quantize_input: bool,
    ) -> None:
        options = resolve_kernel(row, config, quantize_input)
        _core.validate_config(fleet_params, options, bootstrap.world_size)
        even_share(fleet_params, bootstrap.world_size)
        rows, hidden = fleet_params.max_tokens_per_rank, fleet_params.token_hidden_size
        refuse_capture("Allocating a buffer", 0 if device.type == "cuda" else None)

        def zeros(columns: int, dtype: str) -> Tensor:
            kind = getattr(torch, dtype)
            size = rows, columns * kind.itemsize
            return torch.zeros(size, dtype=torch.uint8, device=device).view(kind)

        self.row, self.config, self.quantize_input = row, config, quantize_input
        if quantize_input:
            self.x, self.x_sf = zeros(hidden, "bfloat16"), None
        else:
            codes, packing, scales, block = _CODES[row.arithmetic(config).activations]
            self.x, self.x_sf = zeros(hidden // packing, codes), zeros(-(-hidden // block), scales)
        self.topk_idx = zeros(config.top_k, "int64").fill_(-1)
        self.topk_weights = zeros(config.top_k, "float32")
        super().__init__(
            bootstrap, fleet_params, self.x.device.index, with_output=row.supports_output_view
        )

    def batch(self, num_tokens: int | None) -> MoEEpTensors:
        """The first `num_tokens` rows; None is all of them."""
        if self.x is None:
            raise MoEEpConfigError("symm_buffer was destroyed; get a new one.")
        if num_tokens is not None:
            require_integer("num_tokens", num_tokens, 0)
            if num_tokens > len(self.x):
                raise MoEEpConfigError(
                    f"num_tokens is {num_tokens}, but num_max_tokens is {len(self.x)}; "
                    "split the batch, or get a larger buffer on every rank."
                )
        tensors = self.x, self.topk_idx, self.topk_weights, self.x_sf
        return MoEEpTensors(*(None if x is None else x[:num_tokens] for x in tensors))

    def destroy(self) -> None:
        super().destroy()
        self.x = self.x_sf = self.topk_idx = self.topk_weights = None


def front_end(row: Row) -> tuple[Callable[..., InputBuffer], Callable[..., Tensor]]:
    """`get_symm_buffer_for_<name>_mega_moe` and `<name>_mega_moe` of one kernel."""

    def get_symm_buffer(
        num_total_experts: int,
        num_max_tokens: int,
        num_topk: int,
        hidden: int,
        intermediate: int,
        rank: int,
        world_size: int,
        *,
        bootstrap: BootstrapConfig | None = None,
        device: Any = None,
        quantize_input: bool = not row.takes_codes,
        **options: Any,
    ) -> InputBuffer:
        """A buffer for batches of up to `num_max_tokens`. `options` are fields of the config.

        `bootstrap` says how the ranks meet, if not through torch's default group or the launcher.
        `device` is, by default, this rank's GPU if there is one.
        """
        require_torch("A symmetric buffer")
        bootstrap = bootstrap or BootstrapConfig(world_size, rank)
        bootstrap = replace(bootstrap, world_size=world_size, rank=rank)
        if device is None:
            device = device_name(default_gpu(bootstrap))
        config = row.config(intermediate, num_topk, **options)
        fleet_params = FleetParams(num_total_experts, num_max_tokens, hidden)
        return InputBuffer(
            row, config, bootstrap, fleet_params, torch.device(device), quantize_input
        )

    def mega_moe(
        y: Tensor | None,
        transformed_l1: Any,
        transformed_l2: Any,
        symm_buffer: InputBuffer,
        *,
        num_tokens: int | None = None,
        **options: Any,
    ) -> Tensor:
        """Runs the layer on the buffer's batch into bf16 `y[:num_tokens]`, and returns that.

        Collective. It computes from what the weights hold now: it reads them in place where the
        kernel can, and otherwise packs them for every call. Only a call in place, after the first,
        can be captured. `options` that are not None take the place of the buffer's.
        """
        if getattr(symm_buffer, "row", None) is not row:
            raise MoEEpConfigError(
                f"symm_buffer is not for {row.name}; pass one from {get_symm_buffer.__name__}."
            )
        t = symm_buffer.batch(num_tokens)
        config = copy(symm_buffer.config)
        options = {name: value for name, value in options.items() if value is not None}
        if unknown := options.keys() - vars(config).keys():
            raise TypeError(f"{min(unknown)} is given, but is no field of {row.config.__name__}.")
        vars(config).update(options)
        resolve = partial(resolve_kernel, row, quantize_input=symm_buffer.quantize_input)
        rows = symm_buffer.view_for(t)[1] if y is None else y[: t.num_tokens]
        symm_buffer.run((transformed_l1, transformed_l2), config, resolve, t, rows)
        return rows

    mega_moe.__name__ = mega_moe.__qualname__ = f"{row.short_name}_mega_moe"
    get_symm_buffer.__name__ = f"get_symm_buffer_for_{mega_moe.__name__}"
    get_symm_buffer.__qualname__ = get_symm_buffer.__name__
    return get_symm_buffer, mega_moe
