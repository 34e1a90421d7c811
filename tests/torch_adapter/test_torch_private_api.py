"""Every private PyTorch name must stand in `_private_api.py`."""

import ast
from pathlib import Path

import pytest

import fastdrop.torch

pytestmark = pytest.mark.before_enable

PACKAGE_DIRECTORY = Path(fastdrop.torch.__file__).parent
NAMED_TUPLE_MEMBERS = {"_replace", "_asdict", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def find_private_names(source):
    """Return the private names that `source` imports from PyTorch, or reads from other objects."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                names += [name for name in path if path[0] == "torch" and is_private(name)]
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            is_own_attribute = isinstance(node.value, ast.Name) and node.value.id == "self"
            if not is_own_attribute and node.attr not in NAMED_TUPLE_MEMBERS:
                names.append(node.attr)
    return names


def test_find_private_names_sees_each_form():
    source = "import torch._a\nfrom torch.x import _b\nfrom torch._c import y\ntensor._d\nself._e"
    assert find_private_names(source) == ["_a", "_b", "_c", "_d"]


def test_private_names_are_in_one_file():
    paths = [
        path
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if find_private_names(path.read_text("utf-8"))
    ]
    assert paths == [PACKAGE_DIRECTORY / "_private_api.py"]
