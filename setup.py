"""Builds the extension module. All other metadata is in pyproject.toml."""

import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The tests of the C library read this file too, and so does clangd. Its reasons:
# -O2: -O3 makes the kernel six times as large and no faster.
# -ffp-contract=off: a fused multiply-add rounds once, so results would differ between CPUs.
FLAGS_FILE = "src_c/compile_flags.txt"
COMPILER_FLAGS = [*Path(FLAGS_FILE).read_text().split(), "-g0"]
if sys.platform == "linux":  # Windows and macOS probe the stack by default.
    COMPILER_FLAGS.append("-fstack-clash-protection")


class BuildExtension(build_ext):
    """Compiles the source files in parallel, or with Zig on Windows."""

    def build_extension(self, extension: Extension) -> None:
        if sys.platform == "win32":
            self.build_with_zig(extension)
            return
        compile_serially = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda path: compile_serially([path], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extension(extension)

    def build_with_zig(self, extension: Extension) -> None:
        """Use Zig's clang: MSVC lacks the vector extensions, and MinGW misaligns AVX spills."""
        output_path = Path(self.get_ext_fullpath(extension.name))
        output_path.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"]
        command += ["-shared", *COMPILER_FLAGS, "-DMS_WIN64"]
        python_library = f"python{sys.version_info.major}{sys.version_info.minor}"
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            command.append("-DPy_GIL_DISABLED=1")
            python_library += "t"
        command += [f"-I{directory}" for directory in extension.include_dirs + self.include_dirs]
        command += [*extension.sources, str(Path(sys.base_prefix, "libs", f"{python_library}.lib"))]
        self.spawn([*command, "-o", str(output_path)])


extension = Extension(
    "fastdrop._core._fastdrop",
    sources=["fastdrop/_core/_fastdrop.pyx", *sorted(glob("src_c/**/*.c", recursive=True))],
    depends=[FLAGS_FILE, *sorted(glob("src_c/**/*.h", recursive=True))],
    include_dirs=["src_c", numpy.get_include()],
    extra_compile_args=COMPILER_FLAGS,
    extra_link_args=["-pthread"],
    libraries=["m", "dl"],
)

# The generated C compiles only against the headers of the NumPy version that it was generated for.
generated_directory = f"build/numpy-{numpy.__version__}"
setup(
    ext_modules=cythonize([extension], build_dir=generated_directory),
    cmdclass={"build_ext": BuildExtension},
)
