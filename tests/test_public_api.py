"""Docstrings, doctests and type hints of all public names."""

import ast
import doctest
import inspect
import pickle
import pydoc
import re
import typing
from pathlib import Path

import pytest
from example_runner import (
    call_in_new_process,
    find_imported_modules,
    run_doctests,
    skip_unless_installed,
)
from public_api import PUBLIC_MODULES, RESULT_CLASSES, get_public_objects, get_unannotated_signature

import fastdrop as fd
from fastdrop import _core

PACKAGE_DIRECTORY = Path(fd.__file__).parent


def find_docstring_problems(name, value):
    """Yield a description of each required part that the docstring of `value` lacks."""
    if not value.__doc__:  # `inspect.getdoc` would accept a docstring from a base class.
        yield "no docstring"
        return
    parameter_names = list(get_unannotated_signature(value).parameters)
    if not parameter_names or name in RESULT_CLASSES:
        return
    docstring = inspect.cleandoc(value.__doc__)
    sections = dict(re.findall(r"^(\w+):\n((?: {4}.*\n?|\n)+)", docstring, re.MULTILINE))
    documented_names = re.findall(r"^ {4}\**(\w+):", sections.get("Args", ""), re.MULTILINE)
    if documented_names != parameter_names:
        yield f"Args lists {documented_names}, but the parameters are {parameter_names}"
    returns_value = not isinstance(value, type) and (
        typing.get_type_hints(value).get("return") is not type(None)
    )
    if returns_value and "Returns" not in sections:
        yield "no Returns section"
    if "Raises" not in sections:
        yield "no Raises section"
    if ">>> " not in docstring:
        yield "no doctest"


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_docstrings_are_complete(module_name):
    objects = get_public_objects(module_name)
    assert objects
    problems = [
        f"{name}: {problem}"
        for name, value in objects.items()
        for problem in find_docstring_problems(name, value)
    ]
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_type_hints_are_complete_and_resolve(module_name):
    for name, value in get_public_objects(module_name).items():
        hints = typing.get_type_hints(value)
        if isinstance(value, type):
            hints |= typing.get_type_hints(value.__init__)
        assert hints.keys() >= {*get_unannotated_signature(value).parameters, "return"}, name


def parse_doctests(path):
    """Return the doctests of a source file, without importing it."""
    doctests = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        is_documentable = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if is_documentable and ">>> " in (docstring := ast.get_docstring(node) or ""):
            name, line_index = getattr(node, "name", path.stem), node.body[0].lineno - 1
            parser = doctest.DocTestParser()
            doctests.append(parser.get_doctest(docstring, {}, name, str(path), line_index))
    return doctests


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)


FILES_WITH_DOCTESTS = sorted(filter(parse_doctests, PACKAGE_DIRECTORY.rglob("*.py")))


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES_WITH_DOCTESTS, ids=get_module_name)
def test_doctests_pass(path):
    doctests = parse_doctests(path)
    source = "".join(example.source for test in doctests for example in test.examples)
    skip_unless_installed([get_module_name(path), *find_imported_modules(source)])
    report = call_in_new_process(run_doctests, doctests)
    assert not report, report


@pytest.mark.slow
def test_doctest_runner_reports_wrong_output():
    test = doctest.DocTestParser().get_doctest(">>> fd.Mask(3).shape\n(4,)", {}, "test", None, 0)
    assert "Got:\n    (3,)" in call_in_new_process(run_doctests, [test])


COMPILED_FUNCTION_NAMES = [name for name in fd.__all__ if hasattr(getattr(fd, name), "__wrapped__")]


@pytest.mark.parametrize("name", COMPILED_FUNCTION_NAMES)
def test_compiled_function_matches_its_declaration(name):
    def get_parameters(*, follow_wrapped):
        parameters = inspect.signature(function, follow_wrapped=follow_wrapped).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]

    function = getattr(fd, name)
    assert get_parameters(follow_wrapped=False) == get_parameters(follow_wrapped=True)
    assert "Args:" in pydoc.render_doc(function)
    assert pickle.loads(pickle.dumps(function)) is function


def test_mode_annotation_lists_all_modes():
    assert set(typing.get_args(_core.Mode)) == set(_core.MODE_NAMES)
