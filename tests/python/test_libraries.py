"""The libraries that are loaded at run time: build flags, probes, structs and `moe-ep doctor`."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch

import moe_ep
from moe_ep import _core
from moe_ep.cli import main

ROOT = Path(__file__).parents[2]
SITE = Path(sysconfig.get_path("platlib"))
CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
COMPILER = shutil.which(os.environ.get("CXX", "c++"))
FLAGS = {"nccl_ep": "BUILD_NCCL_EP", "nixl_ep": "BUILD_NIXL_EP"}
PACKAGES = {"nccl_ep": "nvidia-nccl-cu13", "nixl_ep": "nixl-cu13"}

needs_tools = pytest.mark.skipif(not (CMAKE and COMPILER), reason="no CMake or C++ compiler")


def run(*arguments, **variables):
    """Returns the exit code, and the output on one line. No build flag is inherited."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("BUILD_N")}
    ended = subprocess.run(
        list(map(str, arguments)),
        env=inherited | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    return ended.returncode, " ".join(ended.stdout.split())


@pytest.fixture(scope="module")
def decide(tmp_path_factory):
    """Runs cmake/libraries.cmake as a CUDA build does, for a Python with or without the wheels."""
    folder = tmp_path_factory.mktemp("flags")
    for name in ("with", "without"):
        venv.create(folder / name, symlinks=True)
    (site,) = (folder / "with").glob("lib/python*/site-packages")
    for name in ("nvidia/nccl/lib/libnccl.so.2", ".nixl_cu13.mesonpy.libs/libnixl_capi.so"):
        (site / name).parent.mkdir(parents=True)
        (site / name).touch()

    def decide(*options, has_wheels, **flags):
        return run(
            CMAKE,
            f"-DPython_EXECUTABLE={folder / ('with' if has_wheels else 'without')}/bin/python",
            "-DMOE_EP_WITH_CUDA=ON",
            "-DCUDAToolkit_VERSION_MAJOR=13",
            "-DCMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH=OFF",
            *options,
            "-P",
            ROOT / "cmake/libraries.cmake",
            LD_LIBRARY_PATH="",
            PYTHONPATH="",
            **flags,
        )

    return decide


@needs_tools
@pytest.mark.parametrize("transport", FLAGS)
class TestBuildFlags:
    @pytest.mark.parametrize("fallback", [{}, {"BUILD_NVEP": "1"}], ids=["unset", "BUILD_NVEP=1"])
    def test_unset_tries_and_warns(self, decide, transport, fallback):
        code, printed = decide(has_wheels=True, **fallback)
        assert code == 0 and f"{transport} is on" in printed and "Warning" not in printed
        code, printed = decide(has_wheels=False, **fallback)
        assert code == 0 and f"{transport} is not available" in printed
        assert "Warning" in printed and f"pip install {PACKAGES[transport]}" in printed

    @pytest.mark.parametrize("value", ["1", "True", "yes", " ON "])
    def test_on_needs_the_library(self, decide, transport, value):
        flags = {FLAGS[transport]: value, "BUILD_NVEP": "0"}
        code, printed = decide(has_wheels=True, **flags)
        assert code == 0 and f"{transport} is on" in printed
        code, printed = decide(has_wheels=False, **flags)
        assert code != 0 and f"{FLAGS[transport]} asks for {transport}" in printed
        assert f"pip install {PACKAGES[transport]}" in printed

    def test_off_leaves_it_out(self, decide, transport):
        flag, (other,) = FLAGS[transport], FLAGS.keys() - {transport}
        code, printed = decide(has_wheels=True, BUILD_NVEP="1", **{flag: "0"})
        assert code == 0 and f"{transport} is off ({flag}=0)" in printed
        assert f"{other} is on" in printed
        code, printed = decide(has_wheels=False, BUILD_NVEP="off")
        assert code == 0 and f"{transport} is off (BUILD_NVEP=0)" in printed
        assert "Warning" not in printed

    def test_a_cmake_variable_wins_and_a_typo_fails(self, decide, transport):
        flag = FLAGS[transport]
        code, printed = decide(f"-D{flag}=OFF", has_wheels=False, **{flag: "1"})
        assert code == 0 and f"{transport} is off" in printed
        code, printed = decide(has_wheels=True, **{flag: "ture"})
        assert code != 0 and f'{flag} is "ture"' in printed


@needs_tools
def test_flags_reach_the_loader(tmp_path):
    configure = (CMAKE, "-S", ROOT, "-B", tmp_path, "-DMOE_EP_WITH_CUDA=OFF")
    code, printed = run(*configure, BUILD_NCCL_EP="1")
    assert code != 0 and "this build has no CUDA" in printed
    code, printed = run(*configure, BUILD_NCCL_EP="0", BUILD_NVEP="0")
    assert code == 0, printed

    (tmp_path / "probe.cpp").write_text("""
        #include <iostream>
        #include "world/libraries.cpp"
        int main() {
          for (auto library : {moe_ep::Library::kNccl, moe_ep::Library::kNixl}) {
            const auto status = moe_ep::probe(library);
            std::cout << status.available << ' ' << status.detail << ' ';
          }
        }""")
    folders = [f"-I{path}" for path in (ROOT / "include", ROOT / "src", tmp_path / "src/world")]
    program = tmp_path / "probe"
    built = run(COMPILER, "-std=c++20", *folders, f"{program}.cpp", "-o", program, "-ldl")
    assert built == (0, "")
    printed = run(program)[1]
    assert "0 NCCL is left out: moe_ep was built with BUILD_NCCL_EP=0" in printed
    assert "0 NIXL is left out: moe_ep was built with BUILD_NVEP=0" in printed


@pytest.mark.parametrize("name", ["NCCL", "NIXL", "NVSHMEM"])
def test_a_missing_or_foreign_file_names_the_package(tmp_path, name):
    library = _core.Library[name]
    is_available, detail = _core.probe(library)
    if not is_available:
        assert f" {_core.package_of(library)}`" in detail
        return
    # The extension alone: the package would name the wheel's file, and torch would load NCCL.
    script = """if True:
        import sys, _core
        library = _core.Library[sys.argv[1]]
        for file in sys.argv[2:]:
            _core.set_library_file(library, file)
            print(*_core.probe(library))"""
    (tmp_path / "cut.so").write_bytes(b"\x7fELF")
    files = (tmp_path / "absent.so", tmp_path / "cut.so", "libm.so.6", detail.partition(" in ")[2])
    (tmp_path / Path(_core.__file__).name).symlink_to(_core.__file__)
    code, printed = run(sys.executable, "-c", script, name, *files, PYTHONPATH=str(tmp_path))
    assert code == 0 and printed.endswith(f"True {detail}"), printed
    assert printed.count(f"False {name} cannot be loaded") == 2 and "lacks the function" in printed
    assert printed.count(f"pip install --upgrade {_core.package_of(library)}") == 3


def test_probes_follow_the_installed_wheels():
    wheels = {distribution.name.rpartition("-cu")[0] for distribution in metadata.distributions()}
    for library, wheel, have, can_load in (
        (_core.Library.NCCL, "nvidia-nccl", moe_ep.have_nccl_ep, _core.WITH_CUDA),
        (_core.Library.NIXL, "nixl", moe_ep.have_nixl_ep, True),
    ):
        if wheel in wheels and "left out" not in _core.probe(library)[1]:
            assert have() is can_load
    expected = ["peer"] + ["nccl_ep"] * moe_ep.have_nccl_ep() + ["nixl_ep"] * moe_ep.have_nixl_ep()
    assert moe_ep.available_backends() == expected


def test_our_structs_match_the_libraries_headers(tmp_path):
    headers = [SITE / "nvidia" / name / "include" for name in ("nccl", "nvshmem")]
    nvcc = shutil.which("nvcc")
    if not (COMPILER and nvcc and all(folder.is_dir() for folder in headers)):
        pytest.skip("needs the CUDA toolkit, and the wheels of NCCL and NVSHMEM")
    (tmp_path / "structs.cpp").write_text("""
        #include <nccl.h>
        #include <nvshmem_host.h>
        #include <cstring>
        #include "transports/nccl/api.h"
        #include "world/nvshmem_api.h"
        namespace nccl = moe_ep::transports::nccl;
        namespace nvshmem = moe_ep::world::nvshmem;
        static_assert(nccl::kSuccess == ncclSuccess && nccl::kInProgress == ncclInProgress);
        static_assert(nccl::kBytes == ncclUint8 && sizeof(nccl::UniqueId) == sizeof(ncclUniqueId));
        static_assert(offsetof(nccl::Config, max_blocks) == offsetof(ncclConfig_t, maxCTAs));
        static_assert(offsetof(nccl::Config, name) == offsetof(ncclConfig_t, commName));
        static_assert(nvshmem::kInitWithUniqueId == NVSHMEMX_INIT_WITH_UNIQUEID);
        static_assert(nvshmem::kNotStarted == NVSHMEM_STATUS_NOT_INITIALIZED);
        static_assert(offsetof(nvshmem::Place, rank) == offsetof(nvshmemx_uniqueid_args_t, myrank));
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
        nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
        template <class Ours> bool differs(const void* theirs) {
          static const Ours ours;
          return std::memcmp(&ours, theirs, sizeof ours) != 0;
        }
        int main() {
          config.size = sizeof(nccl::Config);  // Later releases append fields.
          config.version = 22800;
          return differs<nccl::Config>(&config) + 2 * differs<nvshmem::UniqueId>(&id) +
                 4 * differs<nvshmem::Attributes>(&attributes);
        }""")
    cuda = Path(nvcc).resolve().parents[1] / "include"
    folders = [f"-I{f}" for f in (*headers, cuda, cuda / "cccl", ROOT / "include", ROOT / "src")]
    program = tmp_path / "structs"
    assert run(COMPILER, "-std=c++20", "-w", *folders, f"{program}.cpp", "-o", program) == (0, "")
    assert run(program) == (0, "")


def test_doctor_says_what_works_and_why_the_rest_does_not(capsys, monkeypatch):
    has_gpu = _core.WITH_CUDA and torch.cuda.is_available()
    assert main(["doctor", "--json", "--require", "cpu", "--require", "peer"]) == 0
    parts = {part.pop("name"): part for part in json.loads(capsys.readouterr().out)["parts"]}
    assert parts["cuda:0"]["available"] is has_gpu
    assert parts["nccl_ep"]["available"] is (has_gpu and moe_ep.have_nccl_ep())
    assert parts["nixl_ep"]["available"] is moe_ep.have_nixl_ep()
    if not has_gpu:
        remedy = "nvidia-smi" if _core.WITH_CUDA else "Rebuild it with nvcc"
        assert remedy in parts["cuda:0"]["detail"]
    assert main(["doctor", "--require", "cuda"]) == (0 if has_gpu else 1)
    assert "a layer ran correctly" in capsys.readouterr().out

    monkeypatch.setenv("RANK", "[bold]x")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["doctor", "--require", "launcher"]) == 1
    assert "RANK is '[bold]x'" in capsys.readouterr().out


def test_doctors_ranks_print_one_document_even_if_they_cannot_meet(capsys, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    monkeypatch.setenv("LOCAL_RANK", "0")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        assert main(["doctor", "--json", "--require", "launcher"]) == 1
    printed = capsys.readouterr()
    assert "Rank 0 of 2" in json.loads(printed.out)["parts"][-1]["detail"]
    assert "rank 1: Rank 1 of 2 under torchrun, on several hosts. Set MASTER_ADDR" in printed.err
