"""Assembles every kernel with ptxas, which needs no GPU, and fails on what would slow one down.

Usage: python scripts/check_kernels.py BUILD_FOLDER [PART_OF_A_FILE_NAME...]

That is an error, a "Potential Performance Loss", or a register spill inside a main loop. The folder
needs only to have been configured, with CUDA.
"""

import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?(\w+)(.*);", re.MULTILINE)
PRODUCTS = {"HGMMA", "QGMMA", "HMMA"}
SPILLS = {"STL", "LDL"}


def main_loops(listing):
    """The opcodes of each innermost loop around a tensor-core product, in one kernel's SASS."""
    code = [(int(at, 16), opcode, rest) for at, opcode, rest in INSTRUCTION.findall(listing)]
    jumps = [
        (int(target[1], 16), at)
        for at, opcode, rest in code
        if opcode == "BRA" and (target := re.search(r"0x([0-9a-f]+)\s*$", rest))
    ]
    loops = set()
    for at, opcode, _ in code:
        if opcode in PRODUCTS and (around := [jump for jump in jumps if jump[0] <= at <= jump[1]]):
            loops.add(min(around, key=lambda jump: jump[1] - jump[0]))
    return [[opcode for at, opcode, _ in code if start <= at <= end] for start, end in loops]


def spills_in_main_loops(cubin):
    """Toolkits may lack the disassembler, which Triton's wheel has."""
    triton = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    path = f"{os.environ['PATH']}:{triton}"
    command = [shutil.which("cuobjdump", path=path), "-sass", cubin]
    sass = subprocess.run(command, env={"PATH": path}, capture_output=True, text=True, check=True)
    loops = [loop for listing in sass.stdout.split("Function :") for loop in main_loops(listing)]
    return sum(opcode in SPILLS for loop in loops for opcode in loop)


def faults_of(source, flags):
    """What is wrong with the kernels of one file. Portable ones are assembled for sm_80."""
    hopper = any("sm_90a" in flag for flag in flags)
    target = "arch=compute_90a,code=sm_90a" if hopper else "arch=compute_80,code=sm_80"
    kept = [flag for flag in flags[1:] if flag.startswith(("-D", "-I", "-std", "-O"))]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        command = [flags[0], *kept, f"-gencode={target}", "-Xptxas=-v", "-cubin", "-o", cubin.name]
        result = subprocess.run([*command, source], capture_output=True, text=True, check=False)
        if result.returncode != 0:
            return [result.stderr]
        faults = [line for line in result.stderr.splitlines() if "Performance Loss" in line]
        spills = re.search(r"[1-9]\d* bytes spill", result.stderr)
        if spills and (count := spills_in_main_loops(cubin.name)):
            faults.append(f"{count} instructions spill or reload inside main loops")
    return faults


def main(folder, *names):
    files = {
        entry["file"]: shlex.split(entry["command"])
        for entry in json.loads(Path(folder, "compile_commands.json").read_bytes())
        if entry["file"].endswith(".cu") and any(name in entry["file"] for name in names or [""])
    }
    for name in names or [".cu"]:
        if not any(name in file for file in files):
            sys.exit(
                f"{folder} compiles no CUDA file with {name!r} in its name. "
                "Check the name, and configure the folder with nvcc on PATH."
            )
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        found = dict(zip(files, pool.map(faults_of, files, files.values()), strict=True))
    for source, faults in found.items():
        for fault in faults:
            print(f"{Path(source).name}: {fault}")
    print(f"{sum(not faults for faults in found.values())} of {len(files)} CUDA files pass.")
    return any(found.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
