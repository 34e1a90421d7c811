"""Lists the public names of fastdrop, for the tests of docstrings and documented signatures."""

import functools
import inspect
from importlib import import_module

import pytest
from example_runner import skip_unless_installed

PUBLIC_MODULES = [
    "fastdrop",
    "fastdrop.reference",
    "fastdrop.dask",
    pytest.param("fastdrop.jax", marks=pytest.mark.slow),
    pytest.param("fastdrop.torch", marks=pytest.mark.slow),
]
# Classes that only fastdrop instantiates, so that their parameters need no documentation.
RESULT_CLASSES = {"fastdrop.Prediction"}


def import_or_skip(module_name):
    skip_unless_installed([module_name])
    return import_module(module_name)


def get_public_callables(module_name):
    """Return the module's public functions and classes, by qualified name."""
    module = import_or_skip(module_name)
    defined_names = [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module_name
    ]
    values = {name: getattr(module, name) for name in getattr(module, "__all__", defined_names)}
    return {f"{module_name}.{name}": value for name, value in values.items() if callable(value)}


def get_public_members(cls):
    """Return the methods and property getters that `cls` itself defines, by name."""
    members = {}
    for name, member in vars(cls).items():
        if name.startswith("_") and name != "__getitem__":
            continue
        if isinstance(member, property):
            members[name] = member.fget
        elif isinstance(member, functools.cached_property):
            members[name] = member.func
        elif inspect.isroutine(member):
            members[name] = getattr(cls, name)
    return members


def get_public_objects(module_name):
    """Return the module's public functions, classes, methods and getters, by qualified name."""
    objects = get_public_callables(module_name)
    for name, value in list(objects.items()):
        if isinstance(value, type):
            members = get_public_members(value)
            objects |= {f"{name}.{member_name}": member for member_name, member in members.items()}
    return objects


def get_unannotated_signature(function):
    """Return the signature of a function, method or class, without `self` and annotations."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [
            parameter.replace(annotation=parameter.empty)
            for parameter in parameters
            if parameter.name != "self"
        ]
    )
