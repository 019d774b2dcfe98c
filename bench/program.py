"""The command line that the maintainers' programs share."""

from __future__ import annotations

import argparse
import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path

from moe_ep import MoEEpNotBuiltError
from moe_ep.console.arguments import DEVICE
from moe_ep.console.outputs import check_outputs
from moe_ep.console.terminal import choose_device, device_name
from moe_ep.core.files import write_text

VERSION = 1


class Program(argparse.ArgumentParser):
    """`python -m bench.<name>`. One that `measures` takes --device, --json and --commit."""

    def __init__(self, name: str, description: str | None, *, measures: bool = False) -> None:
        super().__init__(f"python -m bench.{name}", description=description)
        self._measures = measures
        if measures:
            self.add_argument("--device", help=DEVICE)
            self.add_argument(
                "--json", type=Path, metavar="FILE", help="also write the results there"
            )
            self.add_argument("--commit", default="unknown", help="what the file says was measured")

    @contextmanager
    def running(self, argv: list[str] | None) -> Iterator[argparse.Namespace]:
        """Gives the arguments. Bad input in this context ends the program with its message."""
        self._argv = sys.argv[1:] if argv is None else argv
        args = self._args = self.parse_args(self._argv)
        try:
            if self._measures:
                args.device = choose_device(args.device)
                check_outputs({"--json": args.json}, {})
            yield args
        except (ValueError, OSError, MoEEpNotBuiltError) as error:
            self.error(str(error))

    def record(self, **results: object) -> None:
        """Writes the --json file, if there is one: how the program ran, and `results`."""
        if self._args.json:
            facts = {
                "version": VERSION,
                "card": device_name(self._args.device),
                "commit": self._args.commit,
                "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
                "command": f"{self.prog} {shlex.join(self._argv)}",
            }
            write_text(
                self._args.json, json.dumps(facts | results, indent=1, default=asdict) + "\n"
            )
