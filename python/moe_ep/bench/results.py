"""The benchmark's results, and the versioned JSON file that stores them."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from moe_ep.core.files import reading, write_text

VERSION = 1
UNIFORM = "uniform"

_DERIVED = ("fastest_peer", "speed_up")  # Stored for readers of the file, and never read back.
_Record = TypeVar("_Record")

_IN_ANOTHER_FORMAT = {("flashinfer_12bit", "bf16")}


@dataclass
class Measurement:
    """One checked time. `failure` says why there is none, or why it does not count.

    `setting` is the one of a peer's settings that gave it.
    """

    us: float | None = None
    replays: int = 0
    error: float | None = None
    worst_token_error: float | None = None
    failure: str | None = None
    setting: str | None = None

    @property
    def valid_us(self) -> float | None:
        """The time, if the output passed its check."""
        return None if self.failure else self.us


@dataclass(kw_only=True)
class Row(Measurement):
    """One cell. `study` is "grid", "models" for the other models, "routing" for traces and their
    uniform counterpart, or "processes" for `ranks` processes, each with these sizes and tokens.
    """

    card: str
    commit: str
    study: str
    shape: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    format: str
    routing: str
    tokens: int
    experts_hit: int
    floor_us: float | None
    ranks: int = 1
    peers: dict[str, Measurement] = field(default_factory=dict)

    @property
    def layer(self) -> str:
        """The shape's name and, for several ranks, their number."""
        return self.shape if self.ranks == 1 else f"{self.shape} on {self.ranks} ranks"

    @property
    def fastest_peer(self) -> str | None:
        """Of those that read the same format and passed their check."""
        times = {
            name: peer.valid_us
            for name, peer in self.peers.items()
            if peer.valid_us and (name, self.format) not in _IN_ANOTHER_FORMAT
        }
        return min(times, key=times.__getitem__, default=None)

    @property
    def speed_up(self) -> float | None:
        """The fastest peer's time over ours."""
        peer_us = self.peers[self.fastest_peer].us if self.fastest_peer else None
        return peer_us / self.valid_us if peer_us and self.valid_us else None


@dataclass
class LayerMemory:
    """Bytes of one layer. `device_growth` is the driver's count of what building it took."""

    shape: str
    format: str
    kernel: str
    max_tokens: int
    source: int
    packed: int
    workspace: int
    build_peak: int
    device_growth: int | None


@dataclass
class Overhead:
    """The same work on one rank, and spread over `ranks` that share the device."""

    shape: str
    format: str
    tokens: int
    ranks: int
    one: Measurement
    many: Measurement


@dataclass
class SplitCell:
    """A cell of the grid on the mega layer and on the split layer, each on one rank."""

    shape: str
    format: str
    tokens: int
    layout: str
    mega: Measurement
    split: Measurement


@dataclass
class Transfer:
    """Dispatch and combine of `tokens` on each rank, and one copy of the `rows` delivered."""

    layout: str
    ranks: int
    tokens: int
    hidden: int
    experts: int
    top_k: int
    rows: int
    dispatch: Measurement
    combine: Measurement
    copy: Measurement


def _restored(record: type[_Record], cells: list[dict[str, Any]]) -> list[_Record]:
    """Stored records, whose nested objects are all measurements."""
    return [
        record(**{k: Measurement(**v) if isinstance(v, dict) else v for k, v in cell.items()})
        for cell in cells
    ]


def _encoded(value: object) -> str:
    """JSON with a line for each item of a list. Indenting is too slow to do during a run."""
    encode = json.JSONEncoder(allow_nan=False, default=vars).encode
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(f"  {encode(item)}" for item in value) + "\n ]"
    return encode(value)


@dataclass
class Results:
    """One run. `complete` stays false in the file of a run that was cut off."""

    card: str
    commit: str
    date: str
    torch: str
    command: str
    complete: bool = False
    read_bytes_per_s: dict[str, float] = field(default_factory=dict)
    matrix_flop_per_s: dict[str, float] = field(default_factory=dict)
    peer_versions: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    layers: list[LayerMemory] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    overheads: list[Overhead] = field(default_factory=list)
    splits: list[SplitCell] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    eager_forward: Measurement | None = None

    @property
    def cells(self) -> int:
        """How many have been measured, failed or not."""
        return len(self.rows) + len(self.overheads) + len(self.splits) + len(self.transfers)

    @property
    def passed(self) -> bool:
        """Whether every cell of our own layer ran and met its accuracy bound."""
        sides = [side for cell in self.overheads for side in (cell.one, cell.many)]
        sides += [cell.split for cell in self.splits]
        sides += [side for cell in self.transfers for side in (cell.dispatch, cell.combine)]
        return not any(each and each.failure for each in (*self.rows, *sides, self.eager_forward))

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that it is whole whenever the run ends."""
        rows = [vars(row) | {name: getattr(row, name) for name in _DERIVED} for row in self.rows]
        data = {"version": VERSION, **vars(self), "rows": rows}
        fields = ",\n".join(f' "{name}": {_encoded(value)}' for name, value in data.items())
        write_text(path, f"{{\n{fields}\n}}\n")

    @classmethod
    def load(cls, path: Path) -> Results:
        """Reads what `save` wrote."""
        remedy = "Write it again with moe-ep bench --json."
        with reading(path, VERSION, "a benchmark result", remedy) as data:
            data["layers"] = [LayerMemory(**layer) for layer in data["layers"]]
            for row in data["rows"]:
                row["peers"] = {name: Measurement(**peer) for name, peer in row["peers"].items()}
                for name in _DERIVED:
                    row.pop(name, None)
            data["rows"] = [Row(**row) for row in data["rows"]]
            data["overheads"] = _restored(Overhead, data["overheads"])
            data["splits"] = _restored(SplitCell, data.get("splits", []))
            data["transfers"] = _restored(Transfer, data.get("transfers", []))
            if data.get("eager_forward"):
                data["eager_forward"] = Measurement(**data["eager_forward"])
            return cls(**data)
