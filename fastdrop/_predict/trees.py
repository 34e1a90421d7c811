"""Traversal of nested tuples, lists, mappings and dataclasses, such as a model's output."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

# The indices, keys and field names that lead from the root of a tree to a leaf.
Path = tuple[Any, ...]
LeafFunction = Callable[[Any, Path], Any]


def map_leaves(
    function: LeafFunction,
    tree: Any,
    is_leaf: Callable[[Any], bool] | None = None,
    path: Path = (),
) -> Any:
    """Return a copy of `tree` in which each leaf is replaced by `function(leaf, path)`.

    Containers keep their classes where possible. None is an empty subtree, and stays None.
    A container for which `is_leaf` returns True is passed to `function` whole.
    """
    if tree is None:
        return None
    if is_leaf is not None and is_leaf(tree):
        return function(tree, path)
    if isinstance(tree, tuple | list):
        items = [
            map_leaves(function, item, is_leaf, (*path, index)) for index, item in enumerate(tree)
        ]
        return items if isinstance(tree, list) else _rebuild_tuple(tree, items)
    if isinstance(tree, Mapping):
        result = copy.copy(tree) if hasattr(tree, "__setitem__") else {}
        for key, item in tree.items():
            result[key] = map_leaves(function, item, is_leaf, (*path, key))
        return result
    if dataclasses.is_dataclass(type(tree)):
        result = copy.copy(tree)
        for field in dataclasses.fields(tree):
            item = getattr(tree, field.name, None)
            # Unlike `dataclasses.replace`, this does not pass the new leaves to `__post_init__`.
            object.__setattr__(
                result, field.name, map_leaves(function, item, is_leaf, (*path, field.name))
            )
        return result
    return function(tree, path)


def _rebuild_tuple(template: tuple[Any, ...], items: list[Any]) -> Any:
    if hasattr(template, "n_fields"):  # A struct sequence, such as the result of `torch.max`.
        return type(template)(items)
    return getattr(template, "_make", tuple)(items)


def get_leaves(tree: Any) -> dict[Path, Any]:
    """Return the leaves of `tree` by path, in traversal order."""
    leaves: dict[Path, Any] = {}
    map_leaves(lambda leaf, path: leaves.setdefault(path, leaf), tree)
    return leaves


def is_list(node: object) -> bool:
    """The `is_leaf` predicate for NumPy, where a list is an array."""
    return isinstance(node, list)


def format_output_path(path: Path) -> str:
    """Return a name such as `output['logits'][0]` for error messages."""
    return "output" + "".join(f"[{key!r}]" for key in path)
