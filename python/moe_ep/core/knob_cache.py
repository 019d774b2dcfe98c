"""The file of tuned knobs. It may hold other programs' entries, which are kept as they are."""

from __future__ import annotations

import fcntl
import json
import os
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from moe_ep import _core
from moe_ep.core.caller import warn_caller
from moe_ep.core.files import write_text

VERSION = 1
_OFF = ("0", "off", "none", "disable", "disabled")


class Key(NamedTuple):
    """What an entry was tuned for, but for its token count."""

    device: str
    dtype: str
    world_size: int
    hidden: int
    intermediate: int
    num_experts: int
    topk: int
    combine_dtype: str
    kernel: str  # Only this package's entries have one.


def cache_path() -> Path | None:
    """The cache's file, or None if the cache is turned off."""
    given = os.environ.get("MOE_EP_KNOB_CACHE") or os.environ.get("FLASHINFER_MOE_EP_KNOB_CACHE")
    if given and given.strip().lower() in _OFF:
        return None
    folder = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(given or f"{folder}/moe_ep/moe_ep_knob_cache.json"))


def read_entries() -> list[dict[str, Any]]:
    """Every entry. A bad file warns, and has none."""
    if (path := cache_path()) is None:
        return []
    try:
        return list(_read(path)["entries"])
    except (OSError, ValueError) as error:
        warn_caller(f"The knob cache {path} is ignored: {error}. Correct it or delete it.")
        return []


def choose(entries: list[dict[str, Any]], key: Key, max_tokens: int) -> dict[str, int]:
    """The knobs for the least token count that covers `max_tokens`, or else for the largest."""
    matches = [entry for entry in entries if _is_for(entry, key)]
    if not matches:
        return {}
    covering = [entry["max_tokens"] for entry in matches if entry["max_tokens"] >= max_tokens]
    count = min(covering, default=max(entry["max_tokens"] for entry in matches))
    return _core.own_knobs([e for e in matches if e["max_tokens"] == count][-1]["knobs"])


def record(key: Key, max_tokens: int, knobs: dict[str, int], p50_us: float, source: str) -> bool:
    """Adds an entry, or replaces this package's earlier one. Warns if the file cannot take it."""
    if (path := cache_path()) is None:
        return False
    place = key._asdict() | {"max_tokens": max_tokens}
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    entry = place | {"knobs": knobs, "p50_us": p50_us, "source": source, "tuned_at": now}
    try:
        path = Path(os.path.realpath(path))
        _read(path)  # Nothing is made beside a bad file.
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(path.name + ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            cache = _read(path)
            kept = [old for old in cache["entries"] if not place.items() <= old.items()]
            write_text(path, json.dumps(cache | {"entries": [*kept, entry]}, indent=1) + "\n")
    except (OSError, ValueError) as error:
        warn_caller(
            f"The tuned knobs were not recorded in {path}: {error}. Correct the file, or name "
            "another in MOE_EP_KNOB_CACHE."
        )
        return False
    return True


def _is_ours(entry: dict[str, Any]) -> bool:
    knobs = entry.get("knobs")
    return "kernel" in entry or (
        isinstance(knobs, dict) and not knobs.keys().isdisjoint(_core.KNOBS)
    )


def _is_for(entry: dict[str, Any], key: Key) -> bool:
    return _is_ours(entry) and key._asdict().items() <= ({"kernel": key.kernel} | entry).items()


def _read(path: Path) -> dict[str, Any]:
    # A folder that cannot be searched, such as another user's home, holds no cache either.
    if os.path.exists(path) and not path.is_file():
        raise ValueError("it is not a regular file")
    text = path.read_bytes() if os.path.exists(path) else b""
    if not text:
        return {"version": VERSION, "entries": []}
    try:
        cache = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(cache, dict) or not isinstance(cache.get("entries"), list):
        raise ValueError('it is not a JSON object with a list of "entries"')
    if cache.get("version") != VERSION:
        raise ValueError(
            f"its version is {cache.get('version')!r}, and this release reads {VERSION}"
        )
    for number, entry in enumerate(cache["entries"], 1):
        try:
            _check(entry)
        except (TypeError, ValueError) as error:
            raise ValueError(f"in entry {number}, {str(error).rstrip('.')}") from None
    return cache


def _check(entry: object) -> None:
    if not isinstance(entry, dict):
        raise ValueError("there is no JSON object")
    if not _is_ours(entry):
        return
    texts = ("device", "dtype", "combine_dtype", "kernel")
    for name in (*Key._fields, "max_tokens"):
        value = entry.get(name, "" if name == "kernel" else None)
        if type(value) is not (str if name in texts else int):
            raise ValueError(
                f"{name} is {value!r}, not {'text' if name in texts else 'an integer'}"
            )
    _core.own_knobs(entry.get("knobs"))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"an object holds {name!r} twice")
        members[name] = value
    return members
