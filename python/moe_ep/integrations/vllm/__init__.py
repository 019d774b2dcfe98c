"""The entry point that vLLM calls in each of its processes. docs/serving.md describes it."""

from __future__ import annotations

from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.engines import is_switched_on

_SWITCH = "MOE_EP_VLLM"
_RELEASES = ("0.35", "0.36")  # The plug-in relies on their internals.


def register() -> None:
    """With MOE_EP_VLLM=1, serves vLLM's routed experts. Otherwise it leaves vLLM as it is."""
    if not is_switched_on(_SWITCH):
        return
    from vllm import __version__

    if ".".join(__version__.split(".")[:2]) not in _RELEASES:
        raise MoEEpConfigError(
            f"vLLM is {__version__}, and moe_ep's plug-in supports {' and '.join(_RELEASES)}; "
            f"install one of those, or unset {_SWITCH}."
        )
    from moe_ep.integrations.vllm.hooks import install

    install()
