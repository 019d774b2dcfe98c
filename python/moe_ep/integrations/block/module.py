"""The module that `load_block` returns."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from moe_ep.core.calls import on_stream, refuse_capture
from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.block.router import Router
from moe_ep.integrations.graphs import WatchedLayer
from moe_ep.modes.mega_layer import MoEEpMegaLayer
from moe_ep.tensors import MoEEpTensors, Tensor
from moe_ep.weights import MoEWeightPack

_TOKENS = (torch.bfloat16, torch.float16)
_FLOATS = (torch.float32, *_TOKENS)
_INTEGERS = (torch.int32, torch.int64)
_ROUTER = "router_fingerprint"


class MoEBlock(torch.nn.Module):
    """One rank's part of a model's MoE block, for inference.

    Attributes:
        experts: The layer of the routed experts, for `rebalance`, `update_weights` and the like.
        shared_experts: A layer of this rank alone, or None if they run in `experts`' launch.
        hidden_size: H.
        device: Where its tokens must be.
    """

    def __init__(
        self,
        router: Router,
        experts: WatchedLayer,
        shared_experts: MoEEpMegaLayer | None,
        latent: tuple[Tensor, Tensor] | None,
        averages: bool,
        stream: int,
        fingerprint: bytes,
    ) -> None:
        super().__init__()
        self.experts, self.shared_experts = experts, shared_experts
        self.hidden_size, self.device = router.hidden_size, router.device
        self._router, self._averages, self._stream = router, averages, int(stream)
        self._latent = latent and [weight.bfloat16() for weight in latent]
        self._layers = [layer for layer in (experts, shared_experts) if layer is not None]
        experts.companions = router, shared_experts
        self._fingerprint = fingerprint
        for layer in self._layers:
            layer.persistent_weights = True

    def forward(
        self,
        x: Tensor,
        input_ids: Tensor | None = None,
        *,
        logits: Tensor | None = None,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        return_routing: bool = False,
    ) -> Any:
        """The block's result for bf16 or fp16 [..., H], as a new tensor like `x`. Collective.

        Args:
            x: The tokens.
            input_ids: [...], their ids in the vocabulary. Only a layer that looks its experts up by
                them reads them.
            logits: [..., E], in place of the router's matmul.
            topk_ids: [..., K], in place of the router's choice. It still weights them.
            topk_weights: [..., K], with `topk_ids`. They are used as given, with no scaling.
            return_routing: Returns `(y, topk_ids, topk_weights)`.
        """
        arguments = x, input_ids, logits, topk_ids, topk_weights
        if self._stream:
            with on_stream(self._stream, self._router.device.index):
                y, ids, weights = self._run(*arguments)
        else:
            y, ids, weights = self._run(*arguments)
        if not return_routing:
            return y
        top_k = self._router.top_k
        return y, *(
            each[:, :top_k].contiguous().view(*x.shape[:-1], top_k) for each in (ids, weights)
        )

    def update_shared_expert(self, weights: MoEWeightPack) -> None:
        """Replaces its weights by a pack of one. Not collective; graphs follow."""
        if self.shared_experts is None:
            self.experts.update_shared_expert(weights)
        else:
            self.shared_experts.update_weights(weights)

    def warmup(self) -> None:
        """Connects, runs a token that goes to no routed expert, and checks. Collective."""
        router = self._router
        refuse_capture("warmup", router.device.index)
        with on_stream(self._stream, router.device.index):
            x = torch.zeros(1, self.hidden_size, dtype=torch.bfloat16, device=router.device)
            self(x, topk_ids=torch.full((1, router.top_k), -1, device=router.device))
        self.check()

    def check(self) -> None:
        """Waits for queued calls, and raises what the device recorded."""
        for layer in self._layers:
            layer.check()

    def raise_recorded_errors(self) -> None:
        """As `check`, but without waiting."""
        for layer in self._layers:
            layer.raise_recorded_errors()

    def resynchronize(self) -> None:
        """Puts the ranks in step again, after an error on any of them. Collective."""
        for layer in self._layers:
            layer.resynchronize()

    def destroy(self) -> None:
        """Waits for queued calls and frees the experts' memory. Not collective; repeatable."""
        with ExitStack() as stack:  # Each layer is freed, even if another raises.
            for layer in self._layers:
                stack.callback(layer.destroy)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The router never changes, so its fingerprint stands for it. The layers add the rest."""
        destination[prefix + _ROUTER] = torch.tensor(list(self._fingerprint), dtype=torch.uint8)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        saved = state.pop(prefix + _ROUTER, None)
        if saved is not None and saved.tolist() != list(self._fingerprint):
            raise MoEEpConfigError(
                f"{prefix}{_ROUTER} is that of another router than this block's; load the block "
                "from the checkpoint and the layer that the saved one came from."
            )
        super()._load_from_state_dict(state, prefix, *others)

    def _run(self, x: Tensor, *routing: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        try:
            self._check("x", x, _TOKENS, getattr(x, "shape", ())[:-1], self.hidden_size)
            tokens = x.reshape(-1, self.hidden_size).bfloat16()
            is_plain = not self._latent and all(each is None for each in routing[1:])
            if not (leads := is_plain and self._router.can_lead(tokens)):
                ids, weights, *shared_routes = self._route(tokens, x.shape[:-1], *routing)
            inputs = _project(tokens, self._latent[0]) if self._latent else tokens
        except Exception:
            self.experts.count_refusal()  # Or the peers would take the next call for this one.
            raise
        if leads:
            y, ids, weights = self._router.lead(self.experts, tokens)
        else:
            y = self.experts(MoEEpTensors(inputs, ids, weights))
        if self._latent:
            y = _project(y, self._latent[1])
        if self.shared_experts is not None:
            y = y + self.shared_experts(MoEEpTensors(tokens, *shared_routes))
        if self._averages:
            y = y / 2
        return y.view(x.shape).to(x.dtype), ids, weights

    def _route(
        self,
        tokens: Tensor,
        batch: tuple[int, ...],
        input_ids: Tensor | None,
        logits: Tensor | None,
        ids: Tensor | None,
        weights: Tensor | None,
    ) -> list[Tensor]:
        router = self._router
        if weights is not None and (ids is None or logits is not None):
            raise MoEEpConfigError(
                "topk_weights is given without topk_ids, or with logits; pass it with topk_ids "
                "alone."
            )
        if logits is not None:
            self._check("logits", logits, _FLOATS, batch, router.num_experts)
            logits = logits.reshape(-1, router.num_experts).float()
        if ids is not None:
            self._check("topk_ids", ids, _INTEGERS, batch, router.top_k)
            ids = ids.reshape(-1, router.top_k)
        elif router.table is not None:
            self._check("input_ids", input_ids, _INTEGERS, batch)
            assert input_ids is not None
            ids = router.look_up(input_ids.reshape(-1))
        if weights is not None:
            self._check("topk_weights", weights, _FLOATS, batch, router.top_k)
            weights = weights.reshape(-1, router.top_k).float()
        return router.route(tokens, logits, ids, weights)

    def _check(
        self, name: str, value: Any, dtypes: tuple[Any, ...], batch: tuple[int, ...], *last: int
    ) -> None:
        shape, device = [*batch, *last], self._router.device
        if not isinstance(value, torch.Tensor):
            found = "None" if value is None else f"a {type(value).__name__}"
        elif value.dtype in dtypes and list(value.shape) == shape and value.device == device:
            return
        else:
            found = f"{value.dtype} {list(value.shape)} on {value.device}"
        raise MoEEpConfigError(
            f"{name} is {found}; this block takes a tensor of {' or '.join(map(str, dtypes))} "
            f"{shape} on {device}."
        )


def _project(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, weight).bfloat16()  # Autocast may choose another dtype.
