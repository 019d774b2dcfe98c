"""Every transport and layout on real processes, against the reference. split_rank.py has the cases.

It starts NPROC_MULTIRANK ranks (default 4). Under torchrun, its ranks are torchrun's:

    torchrun --nproc-per-node=4 -m pytest tests/python -m "nvep and gpu_4" --backend=peer
"""

import json
import os
import selectors
import subprocess
import sys

import pytest

import split_rank
from moe_ep import BootstrapConfig, available_backends
from moe_ep.core.launcher import detect_launcher
from split_oracle import LAYOUTS

pytestmark = [pytest.mark.nvep, pytest.mark.gpu_4]

SILENCE_S = 180


class Processes:
    """Ranks that serve one case after another. After a failure, new ones take their place."""

    def __init__(self, folders):
        self.folders, self.processes = folders, []

    def run(self, *case):
        self.processes = self.processes or self._start()
        try:
            with selectors.DefaultSelector() as waiting:
                for rank, process in enumerate(self.processes):
                    print(*case, file=process.stdin, flush=True)
                    waiting.register(process.stdout, selectors.EVENT_READ, rank)
                while waiting.get_map():
                    ready = waiting.select(SILENCE_S)
                    assert ready, f"ranks {[k.data for k in waiting.get_map().values()]} hang"
                    for key, _ in ready:
                        waiting.unregister(key.fileobj)
                        if error := json.loads(key.fileobj.readline() or '"It died."'):
                            pytest.fail(f"Rank {key.data}: {error}", pytrace=False)
        except BaseException:
            for process in self.processes:
                process.kill()
            self.end()
            raise

    def end(self):
        """The ranks' exit codes."""
        processes, self.processes = self.processes, []
        try:
            for process in processes:
                process.stdin.close()
            return [process.wait(SILENCE_S) for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.stdout.close()

    def _start(self):
        ranks = os.environ.get("NPROC_MULTIRANK", "4")
        store = self.folders.mktemp("ranks") / "store"
        return [
            subprocess.Popen(
                [sys.executable, split_rank.__file__, str(rank), ranks, store],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
            for rank in range(int(ranks))
        ]


@pytest.fixture(scope="module")
def run_on_all_ranks(tmp_path_factory):
    launcher = detect_launcher()
    if launcher is not None and launcher.world_size > 1:
        bootstrap = BootstrapConfig(launcher.world_size, launcher.rank)
        yield lambda *case: split_rank.run_case(bootstrap, *case)
        split_rank.fleet_of.cache_clear()
    else:
        processes = Processes(tmp_path_factory)
        yield processes.run
        assert not any(processes.end())


@pytest.mark.parametrize("case", split_rank.CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("transport", "on"),
    [
        ("peer", "cpu"),
        ("nixl_ep", "cpu"),
        *(pytest.param(t, "cuda", marks=pytest.mark.gpu) for t in ("peer", "nccl_ep", "nixl_ep")),
    ],
)
def test_transport(request, run_on_all_ranks, transport, on, layout, case):
    # A transport that --backend asks for must be there.
    if transport not in available_backends() and not request.config.getoption("backend"):
        pytest.skip(f"the library of {transport} is missing")
    run_on_all_ranks(case, transport, on, layout)
