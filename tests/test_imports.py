"""The side effects of `import fastdrop`, and the errors for missing optional dependencies."""

import sys
import sysconfig
from types import SimpleNamespace

import pytest
from helpers import run_script

from fastdrop._core import import_optional


@pytest.mark.slow
def test_import_loads_only_numpy_and_threadpoolctl():
    script = """
        import sys, numpy
        before = set(sys.modules)
        import fastdrop
        print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """
    loaded = set(run_script(script).split()) - {"numpy"}
    assert {name for name in loaded if "cython" not in name} == {"fastdrop", "threadpoolctl"}


@pytest.mark.slow
def test_import_does_not_enable_the_gil():
    is_free_threaded = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    script = "import sys, fastdrop; print(sys._is_gil_enabled())"
    assert run_script(script) == str(not is_free_threaded)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup", ["", "sys.modules['threadpoolctl'] = None"], ids=["threadpoolctl", "no_threadpoolctl"]
)
def test_import_installs_no_import_hook(setup):
    script = f"""
        import runpy, sys
        {setup}
        before = list(sys.meta_path)
        import fastdrop
        print(sys.meta_path == before)
        if sys.modules["threadpoolctl"]:
            runpy.run_module("threadpoolctl")  # Fails if its loader has been wrapped.
    """
    assert run_script(script) == "True"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "extra", "statement"),
    [
        ("torch", "torch", "import fastdrop.torch"),
        ("jax", "jax", "import fastdrop.jax"),
        ("dask", "dask", "import fastdrop.dask"),
        ("tqdm", "progress", "fd.predict(fd.dropout, [1.0], progress=True)"),
    ],
)
def test_missing_dependency_error_names_extra_and_command(package, extra, statement):
    script = f"""
        import sys, fastdrop as fd
        sys.modules["{package}"] = None
        try:
            {statement}
        except ModuleNotFoundError as error:
            print(error)
    """
    assert run_script(script).endswith(f"[{extra}]; run: pip install --upgrade {package}")


def test_import_optional_requires_min_version(monkeypatch):
    module = SimpleNamespace(__version__="0.9.1", __version_info__=(0, 9, 1))
    monkeypatch.setitem(sys.modules, "library", module)
    assert import_optional("library", "extra", "feature", min_version=(0, 9, 1)) is module
    with pytest.raises(ImportError, match=r"library 0\.11 or later, but 0\.9\.1 is installed"):
        import_optional("library", "extra", "feature", min_version=(0, 11))
