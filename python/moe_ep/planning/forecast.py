"""The inputs of the core's model of time and memory, and the file of its constants."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from moe_ep import AutoMegaMoeConfig, FleetParams, _core
from moe_ep.core.files import reading, write_text
from moe_ep.workload.formats import FORMATS
from moe_ep.workload.shapes import Shape

VERSION = 1
SHIPPED = Path(__file__).with_name("h100.json")
KERNEL_CONSTANTS = (
    "launch_us",
    "read_bytes_per_s",
    "result_bytes_per_s",
    "padding_rows",
    "overlap",
)
SPLIT_CONSTANTS = ("step_us", "meeting_us", "copy_bytes_per_s")
RATES = {name: f"{each.like or name}_flop_per_s" for name, each in FORMATS.items()}
_NAMES = (
    *KERNEL_CONSTANTS,
    *SPLIT_CONSTANTS,
    "mega_sync_us",
    *dict.fromkeys(RATES.values()),
)


@dataclass(frozen=True)
class Calibration:
    """A card's constants, and the commit whose measurements they were fitted to."""

    card: str
    commit: str
    constants: dict[str, float]

    def save(self, path: Path) -> None:
        """Writes what `load` reads."""
        text = json.dumps({"version": VERSION, **asdict(self)}, indent=1, allow_nan=False)
        write_text(path, text + "\n")

    @classmethod
    def load(cls, path: Path) -> Calibration:
        """Refuses a file of another version, or with a constant that is not a positive number."""
        remedy = "Write one with python -m moe_ep.planning.calibrate --output."
        with reading(path, VERSION, "a calibration", remedy) as data:
            constants = {name: data["constants"][name] for name in _NAMES}
            for name, value in constants.items():
                if type(value) not in (int, float) or not 0 < value < math.inf:
                    raise ValueError(f"{name} is {value!r}, not a positive number")
            return cls(str(data["card"]), str(data["commit"]), constants)


@dataclass(frozen=True)
class Deployment:
    """The GPUs and their batch. Speeds are what one GPU sends, in one direction."""

    gpus: int
    tokens: int
    max_tokens: int
    gpus_per_node: int = 8
    link_gb_per_s: float = 360.0
    network_gb_per_s: float = 50.0
    imbalance: float = 1.0
    layers: int = 1
    memory_gb: float = 80.0
    other_weights_gb: float = 0.0


class Scenario:
    """A layer in a deployment. Its predictions are the `paths` of docs/planning.md."""

    def __init__(self, shape: Shape, format_name: str, deployment: Deployment) -> None:
        self._rate = RATES[format_name]
        config = AutoMegaMoeConfig(
            shape.intermediate,
            shape.top_k,
            weight_format=FORMATS[format_name].weights,
            activation_format=FORMATS[format_name].activations,
            **shape.arithmetic,
        )
        params = FleetParams(shape.experts, deployment.max_tokens, shape.hidden)
        self._records = params, config, deployment

    def predict(
        self, constants: dict[str, float], backend: str = "mega", layout: str = "expert_major"
    ) -> dict[str, Any]:
        """One path."""
        return _core.forecast(*self._records, self._with_rate(constants), backend, layout)

    def rank_paths(self, constants: dict[str, float]) -> list[dict[str, Any]]:
        """Every path, the best first."""
        return _core.rank_paths(*self._records, self._with_rate(constants))

    def _with_rate(self, constants: dict[str, float]) -> dict[str, float]:
        return constants | {"flop_per_s": constants[self._rate]}
