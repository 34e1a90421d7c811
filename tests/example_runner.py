"""Runs a documentation example in a process of its own, since examples change global state.

The processes are forked from a server that has imported the frameworks, which saves seconds per
example. The server never imports fastdrop, so each example must import all that it uses.
"""

import ast
import doctest
import io
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec

import pytest

FRAMEWORKS = ("dask", "jax", "torch")


def skip_unless_installed(module_names):
    """Skip the test if one of these modules, or the framework that it adapts, is missing."""
    for module_name in module_names:
        package, *submodules = module_name.split(".")
        if package == "fastdrop" and submodules and submodules[0] in FRAMEWORKS:
            package = submodules[0]
        if not find_spec(package):
            pytest.skip(f"requires {package}")


def find_imported_modules(source):
    """Yield the name of each module that the Python code `source` imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def call_in_new_process(function, *arguments):
    """Return `function(*arguments)`, or raise its exception."""
    if os.name == "nt":
        context = multiprocessing.get_context("spawn")
    else:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "numpy", *filter(find_spec, FRAMEWORKS)])
    with ProcessPoolExecutor(1, context) as executor:
        return executor.submit(function, *arguments).result()


def run_program(source, filename, working_directory):
    """Run `source` as a script, and return the warnings that a user would see."""
    os.chdir(working_directory)
    with warnings.catch_warnings(record=True) as caught:
        exec(compile(source, filename, "exec"), {"__name__": "__main__"})
    return [f"{warning.category.__name__}: {warning.message}" for warning in caught]


def run_doctests(doctests):
    """Run each `doctest.DocTest` with `np` and `fd` defined, and return the failure report."""
    report = io.StringIO()
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for test in doctests:
        test.globs = {
            "__name__": "__main__",
            "np": import_module("numpy"),
            "fd": import_module("fastdrop"),
        }
        runner.run(test, out=report.write)
    return report.getvalue()
