"""The Markdown pages: their Python blocks, signatures and links.

The Python blocks of a page form one program. A block is only compiled if the line above it is
`<!-- test: skip, REASON -->`, for example because it needs a GPU or several processes.

In a `text` block, a line that starts with `fd.NAME(` or `fastdrop.NAME(` begins a signature. It
continues on indented lines, and may end with `-> result`.
"""

import ast
import inspect
import pkgutil
import re

import pytest
from example_runner import (
    call_in_new_process,
    find_imported_modules,
    run_program,
    skip_unless_installed,
)
from helpers import ROOT
from public_api import (
    PUBLIC_MODULES,
    RESULT_CLASSES,
    get_public_callables,
    get_unannotated_signature,
)

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE_BLOCK = re.compile(
    r"(?P<skip><!-- test: skip, [^\n]+ -->\n+)?^```(?P<language>\w*)\n(?P<code>.*?)^```",
    re.DOTALL | re.MULTILINE,
)
SIGNATURE = re.compile(r"^(?P<name>(?:fd|fastdrop)\.[\w.]+)(?P<rest>\(.*(?:\n .*)*)", re.MULTILINE)


def find_code_blocks(page, language):
    blocks = CODE_BLOCK.finditer(page.read_text("utf-8"))
    return [block for block in blocks if block["language"] == language]


def extract_program(page):
    """Join the page's runnable Python blocks. Blank lines preserve the page's line numbers."""
    program = ""
    for block in find_code_blocks(page, "python"):
        if not block["skip"]:
            line_index = block.string.count("\n", 0, block.start("code"))
            program += "\n" * (line_index - program.count("\n")) + block["code"]
    return program


def get_page_name(page):
    return page.name


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_python_blocks_compile(page):
    blocks = find_code_blocks(page, "python")
    assert len(blocks) == page.read_text("utf-8").count("```python"), "A block is indented."
    for block in blocks:
        ast.parse(block["code"])


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(extract_program, PAGES)), ids=get_page_name)
def test_python_blocks_run_without_warnings(page, tmp_path):
    program = extract_program(page)
    skip_unless_installed(find_imported_modules(program))
    assert call_in_new_process(run_program, program, str(page), tmp_path) == []


@pytest.mark.slow
def test_program_runner_reports_errors_and_warnings(tmp_path):
    with pytest.raises(ZeroDivisionError):
        call_in_new_process(run_program, "1 / 0", "test", tmp_path)
    program = "import warnings; warnings.warn('text')"
    assert call_in_new_process(run_program, program, "test", tmp_path) == ["UserWarning: text"]


def find_signatures():
    """Yield `(qualified name, parameter list)` for each signature in the documentation."""
    for page in PAGES:
        for block in find_code_blocks(page, "text"):
            for match in SIGNATURE.finditer(block["code"]):
                parameter_list = re.split("->|#", match["rest"])[0].strip()
                yield re.sub(r"^fd\.", "fastdrop.", match["name"]), parameter_list


SIGNATURES = list(find_signatures())


@pytest.mark.parametrize(("name", "parameter_list"), SIGNATURES, ids=[s[0] for s in SIGNATURES])
def test_signature_matches_code(name, parameter_list):
    skip_unless_installed([name])
    namespace = {}
    exec(f"def documented{parameter_list}: pass", namespace)
    documented = inspect.signature(namespace["documented"])
    assert str(documented) == str(get_unannotated_signature(pkgutil.resolve_name(name)))


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_signatures_cover_public_api(module_name):
    names_with_parameters = {
        name
        for name, value in get_public_callables(module_name).items()
        if get_unannotated_signature(value).parameters and name not in RESULT_CLASSES
    }
    assert names_with_parameters - {name for name, _ in SIGNATURES} == set()


def get_prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", get_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", get_prose(target), re.MULTILINE)
            # GitHub's rule for turning a heading into an anchor.
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{path}#{anchor}"
