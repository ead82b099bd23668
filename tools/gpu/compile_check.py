#!/usr/bin/env python3
"""Checks the GPU builds without a GPU. Usage: compile_check.py [layouts] [cuda] [rocm]

layouts  the emulator's fragment layouts are CuTe's
cuda     `_C` builds for sm_80 and sm_90a and imports, and so do the sm_89 CUTLASS kernels;
         attention and the matrix products have tensor cores; our own, and the recurrences,
         have no spills; CUTLASS's kernels and the experts' have none in their main loops
rocm     `_C` builds for gfx906 and gfx90a and imports

Needs nvcc, hipcc and: pip install --no-deps nvidia-cuda-{cuobjdump,nvdisasm} nvidia-cutlass
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = Path(sysconfig.get_path("purelib"))
INSPECTED = "attention", "gemm", "cutlass", "recurrent", "rows", "moe"
MAY_SPILL_OUTSIDE_LOOPS = r"^(sm\d+|experts|routing)"  # By the name of the file.

# What the machine code of each kind of kernel must have, by a pattern of `file:function`.
MMA = "HMMA", "LDSM", "LDGSTS"  # mma, ldmatrix and cp.async
INSTRUCTIONS = {
    "attention_(prefill|decode|sliced|invariant)_kernel": MMA,
    "dense_mma_kernel": MMA,
    "attend_rows_mma_kernel": MMA,
    "score_entries_mma_kernel": ("HMMA",),
    "grouped_linear_mma_kernel": ("HMMA",),
    "mixed_mma_kernel.*CodesE[012]": MMA,
    "mixed_mma_kernel.*CodesE[34]": ("HMMA.SP", "LDSM", "LDGSTS"),
    "block_(matmul|experts)_kernel.*MmaSums": ("HMMA",),
    "experts_mma_kernel": MMA,
    "^sm80_int8": ("IMMA", "LDGSTS"),
    "^sm89_fp8": ("QMMA", "LDGSTS"),
    "^sm90a_int8": ("IGMMA", "UTMALDG"),  # wgmma and TMA
    "^sm90a_fp8": ("QGMMA", "UTMALDG"),
    "^sm90a_16_bit_grouped.*bfloat16": ("HGMMA.64x256x16.F32.BF16", "UTMALDG", "UTMASTG"),
    "^sm90a_16_bit_grouped(?!.*bfloat16)": ("HGMMA.64x256x16.F32 ", "UTMALDG", "UTMASTG"),
    "^sm90a_fp8_grouped": ("QGMMA.64x128x32.F32.E4M3", "UTMALDG", "UTMASTG"),
    "^sm90a_fp8_split": ("QGMMA.64x32x32",),  # The tokens are the narrow side.
    "^sm90a_fp8_blocks_split": ("QGMMA.64x32x32",),
    "^sm90a_int8_split": ("IGMMA.64x32x32",),
}
SPILL, PRODUCT = re.compile(r"\b(STL|LDL)\b"), re.compile(r"\b[HIQ]G?MMA\b")


def run(*command):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        sys.exit(f"{result.stdout}\nfailed: {' '.join(map(str, command))}")
    return result.stdout


def compile_target(target, backend, architectures):
    folder = ROOT / "build" / "-".join(["check", *architectures])
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_COMPILER": os.environ.get("CXX", "g++"),  # As pip does, to share its ccache.
        "OCTAVO_BACKEND": backend,
        "OCTAVO_GPU_ARCHS": ";".join(architectures),
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    run("cmake", "-GNinja", "-S", ROOT, "-B", folder, *(f"-D{k}={v}" for k, v in settings.items()))
    jobs = os.environ.get("JOBS", str(os.cpu_count()))
    run("cmake", "--build", folder, "--target", target, "--parallel", jobs)
    return folder


def build(backend, architectures):
    folder = compile_target("_C", backend, architectures)
    ask = f"import sys, torch; sys.path.insert(0, {str(folder)!r}); import _C; "
    built = run(sys.executable, "-c", ask + "print(_C.backend(), _C.gpu_architectures())")
    if built.splitlines()[-1].split() != [backend, *architectures]:
        sys.exit(f"asked for {backend} {architectures}, and got {built}")
    print(f"{backend}: built and imported for {' '.join(architectures)}")
    return folder


def layouts():
    source, program = ROOT / "tests/emulator/check_layouts.cpp", ROOT / "build/check-layouts"
    program.parent.mkdir(exist_ok=True)
    cutlass = Path(os.environ.get("CUTLASS_DIR", PACKAGES / "cutlass_library/source"))
    headers = f"-I{cutlass}/include", f"-I{cutlass}/tools/util/include"
    flags = "-std=c++17", "-w", "-x", "cu", "--expt-relaxed-constexpr"
    run("nvcc", *flags, *headers, source, "-o", program)
    print(run(program), end="")


def cuda():
    inspect(build("cuda", ["80", "90a"]), compile_target("cutlass_sm89", "cuda", ["89"]))


def main_loops(function):
    """The code of each innermost loop with a matrix instruction, in a function's disassembly."""
    code = {
        int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?) *;", function)
    }
    loops = {}
    for end, text in code.items():
        if (branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)$", text)) and int(branch[1], 16) < end:
            start = int(branch[1], 16)
            body = [text for at, text in code.items() if start <= at <= end]
            # Code that waits for a barrier lies after the kernel's end, and jumps back from there.
            if "EXIT" not in body and any(map(PRODUCT.search, body)):
                loops[start, end] = "\n".join(body)
    return [
        body
        for (start, end), body in loops.items()
        if sum(start <= first and last <= end for first, last in loops) == 1
    ]


def spills(function, may_outside_loops):
    """What is wrong with a function's use of local memory, if anything."""
    if not SPILL.search(function):
        return None
    if not may_outside_loops:
        return "keeps values in local memory"
    loops = main_loops(function)
    if PRODUCT.search(function) and not loops:
        return "keeps values in local memory, and its main loop was not found"
    return "spills in its main loop" if any(map(SPILL.search, loops)) else None


def inspect(*folders):
    kernels = dict.fromkeys(INSTRUCTIONS, 0)
    for file in (file for folder in folders for file in folder.glob("**/csrc/gpu/*/*.cu.o")):
        if file.parent.name not in INSPECTED or "scaled_mm" in file.name:
            continue
        for function in run("cuobjdump", "-sass", file).split("Function : ")[1:]:
            name = f"{file.name}:{function.split()[0]}"
            if fault := spills(function, re.match(MAY_SPILL_OUTSIDE_LOOPS, name) is not None):
                sys.exit(f"{name} {fault}")
            for pattern in (pattern for pattern in INSTRUCTIONS if re.search(pattern, name)):
                kernels[pattern] += 1
                if missing := [word for word in INSTRUCTIONS[pattern] if word not in function]:
                    sys.exit(f"{name} has no {missing}")
    for pattern, count in kernels.items():
        if not count:
            sys.exit(f"found no kernel that matches {pattern}")
        print(f"cuda: {count} kernels that match {pattern} have {', '.join(INSTRUCTIONS[pattern])}")


def rocm():
    build("rocm", ["gfx906", "gfx90a"])


if __name__ == "__main__":
    checks = {check.__name__: check for check in (layouts, cuda, rocm)}
    if set(sys.argv[1:]) - set(checks):
        sys.exit(__doc__)
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    os.environ["PATH"] += f":{toolkit / 'bin'}:{PACKAGES / 'nvidia/cu13/bin'}"
    for name in sys.argv[1:] or checks:
        checks[name]()
