"""The entry point that vLLM calls in each of its processes. docs/frameworks.md describes it."""

from __future__ import annotations

import os

from moe_ep.errors import MoEEpConfigError

_SWITCH = "MOE_EP_VLLM"


def register() -> None:
    """With MOE_EP_VLLM=1, serves vLLM's routed experts. Otherwise it leaves vLLM as it is."""
    value = os.environ.get(_SWITCH, "")
    if value in ("", "0"):
        return
    if value != "1":
        raise MoEEpConfigError(f"{_SWITCH} is {value!r}; set it to 1 or 0, or unset it.")
    from vllm import envs

    # vLLM keys its cache of compiled graphs on the variables that it knows.
    envs.environment_variables[_SWITCH] = lambda: value
    from moe_ep.integrations import vllm_experts  # noqa: F401  Registers on its first import.
