"""A module for each row of the table: `sm90.fp8_fp8_bf16_push_cuda`, `auto` and so on.

Each holds the kernel's config, its backend, `preprocess_mega_weights` and its two functions.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

from moe_ep.backends.mega import preprocessors
from moe_ep.backends.mega.backend import BACKENDS
from moe_ep.backends.mega.frontend import front_end
from moe_ep.backends.mega.table import TABLE, Row


def _submodule(parent: ModuleType, name: str) -> ModuleType:
    if not hasattr(parent, name):
        spec = ModuleSpec(f"{parent.__name__}.{name}", None, is_package=True)
        setattr(parent, name, sys.modules.setdefault(spec.name, module_from_spec(spec)))
    return sys.modules[f"{parent.__name__}.{name}"]


def _define_module(row: Row) -> None:
    module = sys.modules[__name__]
    for part in row.name.split("_", 1):
        module = _submodule(module, part)
    get_symm_buffer, mega_moe = front_end(row)
    members = {x.__name__: x for x in (row.config, BACKENDS[row.name], get_symm_buffer, mega_moe)}
    members[f"get_symm_buffer_for_{row.name}_mega_moe"] = get_symm_buffer
    members[f"{row.name}_mega_moe"] = mega_moe
    if row.preprocessor:
        members["preprocess_mega_weights"] = getattr(preprocessors, row.preprocessor)
    vars(module).update(members, __all__=sorted(members), __doc__=row.config.__doc__)


for _row in TABLE:
    _define_module(_row)
