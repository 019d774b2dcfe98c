"""Asks an engine's model whether it loads a tensor of some name, without writing any weight.

Each model has names of its own, and most skip the others without an error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch._subclasses import FakeTensorMode

from moe_ep.tensors import Tensor


class _Reached(BaseException):
    """A tensor has come as far as a parameter's loader. No model's `except` catches this."""


def loads(model: Any, load: Callable[..., Any], names: Iterable[str], like: Tensor) -> bool:
    """Whether `load`, the model's own `load_weights`, takes a tensor under any of these names."""
    with FakeTensorMode():  # A meta tensor could not be moved to a device, as some models do first.
        empty = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    try:
        with _stopping_at_loaders(model):
            load((name, empty) for name in names)
    except (LookupError, AttributeError, ValueError):  # It found no parameter for the name.
        return False
    except (_Reached, Exception):  # Some models read the values themselves, and there are none.
        return True
    return False


def _stop(*_: Any, **__: Any) -> NoReturn:
    raise _Reached


@contextmanager
def _stopping_at_loaders(model: Any) -> Iterator[None]:
    """The engines' own classes of parameter keep the loader behind a property."""
    loaders = [
        (attributes, key, attributes[key])
        for attributes in (vars(parameter) for parameter in model.parameters())
        for key in attributes.keys() & {"weight_loader", "_weight_loader"}
    ]
    for attributes, key, _ in loaders:
        attributes[key] = _stop
    try:
        yield
    finally:
        for attributes, key, loader in loaders:
            attributes[key] = loader
