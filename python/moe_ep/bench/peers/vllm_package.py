"""The files of the installed vLLM. Importing vLLM itself needs one release of PyTorch, whereas its
libraries of kernels use the stable ABI.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import sys
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(str(importlib.metadata.distribution("vllm").locate_file("vllm")))


@cache
def load(file: str) -> Any:
    """A module or a package that imports nothing else of vLLM."""
    name = "vllm_" + file.removesuffix(".py").replace("/", "_")
    spec: Any = importlib.util.spec_from_file_location(name, FOLDER / file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
