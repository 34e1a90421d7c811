"""Imports of optional dependencies, with errors that say what to install."""

from importlib import import_module
from types import ModuleType


def import_optional(
    module_name: str, extra: str, feature: str, min_version: tuple[int, ...] = ()
) -> ModuleType:
    """Import `module_name`, which `feature` requires and the package extra `extra` installs."""
    package_name = module_name.partition(".")[0]
    remedy = f"run: pip install --upgrade {package_name}"
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} requires {package_name}, from fastdrop's extra [{extra}]; {remedy}",
            name=error.name,
        ) from error
    # JAX's `__version_info__` and PyTorch's `__version__` both compare with tuples.
    if min_version and getattr(module, "__version_info__", module.__version__) < min_version:
        raise ImportError(
            f"{feature} requires {package_name} {'.'.join(map(str, min_version))} or later, but "
            f"{module.__version__} is installed; {remedy}"
        )
    return module
