"""Builds the C library with gcc and clang, and runs it on emulated CPUs.

Run it with `pytest -m cross_platform tests/native`. It requires x86-64 Linux with clang,
gcc-aarch64-linux-gnu and qemu-user, and the ziglang package.
"""

import hashlib
import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

pytestmark = pytest.mark.cross_platform

TESTS_DIRECTORY = Path(__file__).parent.parent
SOURCE_DIRECTORY = TESTS_DIRECTORY.parent / "src_c"
VECTORS = json.loads((TESTS_DIRECTORY / "stream_vectors.json").read_text())
MASK_VECTORS = VECTORS["masks"] + VECTORS["long_masks"]
COMPILER_ARGUMENTS = [
    *(SOURCE_DIRECTORY / "compile_flags.txt").read_text().split(),
    *["-Wall", "-Wextra", "-Werror"],
    "-Wframe-larger-than=8192",  # The frames of one call must fit in a stack of 48 KB together.
    f"-I{SOURCE_DIRECTORY}",
    TESTS_DIRECTORY / "native/print_results.c",
    *SOURCE_DIRECTORY.rglob("*.c"),
    *["-pthread", "-lm"],
]


def run_command(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="module")
def get_results(tmp_path_factory):
    """A function that returns `{backend: [digest, *masks]}` for a compiler and an emulator."""

    @cache
    def build_program(compiler):
        program = tmp_path_factory.mktemp("build") / "print_results"
        run_command(*compiler.split(), *COMPILER_ARGUMENTS, "-static", "-o", program)
        return program

    @cache
    def run_program(compiler, emulator):
        arguments = []
        for vector in MASK_VECTORS:
            high, low = divmod(int(vector["key"], 16), 2**64)
            arguments += map(str, [low, high, vector["p"], vector.get("start", 0), vector["count"]])
        lines = run_command(*emulator.split(), build_program(compiler), *arguments).splitlines()
        return {backend: results for backend, *results in map(str.split, lines)}

    return run_program


@pytest.mark.parametrize(
    ("compiler", "emulator", "expected_backends"),
    [
        ("gcc", "", None),
        ("clang", "", None),
        ("gcc", "qemu-x86_64 -cpu Opteron_G1", ["portable"]),
        ("gcc", "qemu-x86_64 -cpu SandyBridge", ["portable"]),
        ("gcc", "qemu-x86_64 -cpu Haswell,-xsave", ["portable"]),
        ("gcc", "qemu-x86_64 -cpu Haswell", ["aesni-avx2", "portable"]),
        ("aarch64-linux-gnu-gcc", "qemu-aarch64 -cpu cortex-a53", ["neon-aes", "portable"]),
        ("clang --target=aarch64-linux-gnu", "qemu-aarch64", ["neon-aes", "portable"]),
    ],
)
def test_backends_match_vectors_and_host(get_results, compiler, emulator, expected_backends):
    results, host_results = get_results(compiler, emulator), get_results("gcc", "")
    assert list(results) == (expected_backends or list(host_results))
    for digest, *masks in results.values():
        assert digest == host_results["portable"][0]
        for vector, mask_hex in zip(MASK_VECTORS, masks, strict=True):
            if "kept" in vector:
                assert mask_hex == vector["kept"]
            else:
                assert hashlib.sha256(bytes.fromhex(mask_hex)).hexdigest() == vector["sha256"]


@pytest.mark.parametrize("target", ["x86_64-macos", "aarch64-macos"])
def test_library_links_for_macos(target, tmp_path):
    program = tmp_path / "print_results"
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", target]
    run_command(*compiler, *COMPILER_ARGUMENTS, "-o", program)
    mach_o_magic = bytes.fromhex("cffaedfe")
    assert program.read_bytes().startswith(mach_o_magic)


def test_installed_extension_runs_without_aes_instructions():
    """The emulated CPU keeps AVX2, which NumPy's BLAS may have been configured to use."""
    emulator = ["qemu-x86_64", "-cpu", "Haswell,-aes"]
    output = run_command(*emulator, sys.executable, TESTS_DIRECTORY / "smoke.py")
    assert output.strip().endswith("on portable")
