"""The entry point that SGLang calls in each of its processes. docs/serving.md describes it."""

from __future__ import annotations

from moe_ep.errors import MoEEpConfigError
from moe_ep.integrations.engines import is_switched_on

_SWITCH = "MOE_EP_SGLANG"
_RELEASE = "1.0.1"  # The plug-in relies on its internals, which patch releases change too.


def register() -> None:
    """With MOE_EP_SGLANG=1, serves SGLang's routed experts. Otherwise it leaves SGLang as it is."""
    try:
        if is_switched_on(_SWITCH):
            _install()
    except Exception as error:
        # SGLang logs a plug-in's `Exception`, and then starts without the plug-in.
        raise SystemExit(f"moe_ep's plug-in cannot start: {error}") from error


def _install() -> None:
    from sglang import __version__

    if __version__.partition("+")[0].partition(".post")[0] != _RELEASE:
        raise MoEEpConfigError(
            f"SGLang is {__version__}, and the plug-in supports {_RELEASE}; "
            f"install that, or unset {_SWITCH}."
        )
    from moe_ep.integrations.sglang.hooks import install

    install()
