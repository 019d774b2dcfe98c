"""The plug-in's options, from vLLM's --additional-config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vllm import envs

from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.engines import SHARE_OF_TIMEOUT
from moe_ep.integrations.serving import check_engine_options, check_switches

_SWITCHES = ("leave_to_vllm", "weights_in_place", "fuse_block")


@dataclass(frozen=True)
class Options:
    """What the user has put under "moe_ep".

    Attributes:
        kernel: Fields of `AutoMegaMoeConfig`.
        leave_to_vllm: vLLM's own kernels get the layers that we cannot serve.
        weights_in_place: None leaves it to vLLM's other settings.
        fuse_block: We also route a block that we know, and run its shared expert if we can.
    """

    kernel: dict[str, Any]
    leave_to_vllm: bool = False
    weights_in_place: bool | None = None
    fuse_block: bool = True


def read_options(config: Any) -> Options:
    additional = config.additional_config
    additional = additional if isinstance(additional, dict) else {}
    for name in ("moe-ep", "weight_format", "activation_format", *_SWITCHES):
        if name in additional:
            raise MoEEpConfigError(
                f"additional_config has {name!r}, which nothing reads. Put our options under "
                '"moe_ep", as in {"moe_ep": {"timeout_s": 60}}.'
            )
    given = additional.get("moe_ep", {})
    if not isinstance(given, dict):
        raise MoEEpConfigError(
            f'additional_config["moe_ep"] is {given!r}; pass options, as in {{"timeout_s": 60}}.'
        )
    check_engine_options(given, _SWITCHES)
    kernel = {
        "timeout_s": SHARE_OF_TIMEOUT * envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS,
        "batch_invariant": envs.VLLM_BATCH_INVARIANT,
    } | given
    switches = {name: kernel.pop(name) for name in _SWITCHES if name in kernel}
    check_switches(switches)
    return Options(kernel, **switches)
