"""Finds a kernel by its config's `kernel_name`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from moe_ep.core.caller import warn_caller
from moe_ep.core.kernel.base import MegaKernelBackend, SplitKernelBackend

Backend = TypeVar("Backend", MegaKernelBackend, SplitKernelBackend)
MegaClass = TypeVar("MegaClass", bound=type[MegaKernelBackend])
SplitClass = TypeVar("SplitClass", bound=type[SplitKernelBackend])


class _Registry(Generic[Backend]):
    def __init__(self, field: str, example: str) -> None:
        self._field, self._example = field, example
        self._classes: dict[str, type[Backend]] = {}
        self._renamed: dict[str, str] = {}

    def decorator(self, base: Any, name: str, aliases: Iterable[str]) -> Callable[[Any], Any]:
        if not isinstance(name, str):
            raise TypeError(f'name is {name!r}; call the decorator with a name, as in ("mine").')
        old_names = [aliases] if isinstance(aliases, str) else list(aliases)
        for alias in old_names:
            if alias == name or alias in self._classes or self._renamed.get(alias, name) != name:
                raise ValueError(f"deprecated_aliases holds {alias!r}, which is taken; drop it.")
        if name in self._renamed:
            raise ValueError(
                f"name is {name!r}, an old name of {self._renamed[name]!r}; choose another."
            )

        def register(backend: Any) -> Any:
            if not (isinstance(backend, type) and issubclass(backend, base)):
                raise TypeError(f"The kernel {name!r} is {backend!r}; subclass {base.__name__}.")
            self._classes[name] = backend
            self._renamed.update(dict.fromkeys(old_names, name))
            return backend

        return register

    def knows(self, config: object) -> bool:
        name = getattr(config, "kernel_name", None)
        return isinstance(name, str) and (name in self._classes or name in self._renamed)

    def find(self, config: object) -> type[Backend]:
        name = getattr(config, "kernel_name", None)
        if not isinstance(name, str):
            raise TypeError(
                f"{self._field} is a {type(config).__name__}, which has no kernel_name; "
                f"pass a kernel's config, such as {self._example}."
            )
        if new_name := self._renamed.get(name):
            warn_caller(
                f"kernel_name {name!r} is deprecated; use {new_name!r}.", DeprecationWarning
            )
            name = new_name
        if name not in self._classes:
            raise KeyError(f"kernel_name is {name!r}; the choices are: {', '.join(self._classes)}.")
        return self._classes[name]


_MEGA = _Registry[MegaKernelBackend]("megakernel", "AutoMegaMoeConfig")
_SPLIT = _Registry[SplitKernelBackend]("kernel", "AutoExpertsConfig")


def register_mega_kernel(
    name: str, *, deprecated_aliases: Iterable[str] = ()
) -> Callable[[MegaClass], MegaClass]:
    """A class decorator. It replaces any kernel of that name; the aliases work, but warn."""
    return _MEGA.decorator(MegaKernelBackend, name, deprecated_aliases)


def register_split_kernel(name: str) -> Callable[[SplitClass], SplitClass]:
    """A class decorator. It replaces any kernel of that name."""
    return _SPLIT.decorator(SplitKernelBackend, name, ())


def create_mega_kernel(config: object) -> MegaKernelBackend:
    """A new instance of the kernel that `config` names. KeyError lists the choices."""
    return _MEGA.find(config)(config)


def create_split_kernel(config: object) -> SplitKernelBackend:
    """A new instance of the kernel that `config` names. KeyError lists the choices."""
    return _SPLIT.find(config)(config)


def is_mega_kernel_config(config: object) -> bool:
    """Whether `config` names a registered mega kernel."""
    return _MEGA.knows(config)


def is_split_kernel_config(config: object) -> bool:
    """Whether `config` names a registered split kernel."""
    return _SPLIT.knows(config)
