"""The handler's declarations, its registration, and its name in profiles."""

import re
import subprocess

import jax
import pytest
from helpers import ROOT, linux_only, run_python
from jax_helpers import KEY, X

from fastdrop.jax import bernoulli, dropout

# The names in XLA's header, without the prefix XLA_FFI_, for those in interface.h.
XLA_STRUCT_NAMES = {
    "xla_extension": "InternalExtension",
    "xla_version": "Api_Version",
    "xla_metadata": "Metadata",
    "xla_metadata_extension": "Metadata_Extension",
    "xla_error_arguments": "Error_Create_Args",
    "xla_api": "Api",
    "xla_buffer": "Buffer",
    "xla_buffers": "Args",
    "xla_array": "Array",
    "xla_string": "ByteSpan",
    "xla_attributes": "Attrs",
    "xla_frame": "CallFrame",
}
XLA_FIELD_NAMES = {"create_error": "XLA_FFI_Error_Create", "buffers": "args"}
XLA_CONSTANT_NAMES = {
    "MAJOR_VERSION": "API_MAJOR",
    "METADATA": "Extension_Metadata",
    "EXECUTE": "ExecutionStage_EXECUTE",
    **{name: f"Error_Code_{name}" for name in ["INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"]},
    **{name: f"DataType_{name}" for name in ["PRED", "F16", "F32", "F64", "BF16"]},
}


@linux_only
def test_interface_matches_jaxlib_header():
    header = ROOT / "src_c/xla/interface.h"
    assertions = [
        f"(int)XLA_{name} == (int)XLA_FFI_{xla_name}"
        for name, xla_name in XLA_CONSTANT_NAMES.items()
    ]
    assertions += ["offsetof(xla_buffers, buffers) == offsetof(XLA_FFI_Rets, rets)"]
    # When this fails and all others pass, raise XLA_MAX_MINOR_VERSION.
    assertions += ["XLA_MAX_MINOR_VERSION >= XLA_FFI_API_MINOR"]
    for body, struct in re.findall(r"struct \{(.*?)\} (\w+);", header.read_text(), re.S):
        for field in re.findall(r"(\w+)(?:[,;]|\)\()", body):
            xla_member = f"XLA_FFI_{XLA_STRUCT_NAMES[struct]}", XLA_FIELD_NAMES.get(field, field)
            for template in ("offsetof({}, {})", "sizeof((({} *)0)->{})"):
                assertions += [
                    f"{template.format(struct, field)} == {template.format(*xla_member)}"
                ]
    assert len(assertions) > 100
    source = f'#include "{header}"\n#include "xla/ffi/api/c_api.h"\n'
    source += "".join(f"static_assert({assertion});\n" for assertion in assertions)
    command = ["c++", "-std=c++17", "-fpermissive", "-fsyntax-only", "-xc++", "-"]
    subprocess.run([*command, "-I", jax.ffi.include_dir()], input=source, text=True, check=True)


# Wraps the handler so that it declares major version 99. The indices count 8-byte words to
# xla_frame.extension_start and xla_metadata_extension.metadata, and then ints to major_version.
DECLARE_UNSUPPORTED_VERSION = """
import ctypes
from fastdrop import _core

get_pointer = ctypes.pythonapi.PyCapsule_GetPointer
get_pointer.argtypes, get_pointer.restype = [ctypes.py_object, ctypes.c_char_p], ctypes.c_void_p
Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
handler = Handler(get_pointer(_core.create_xla_handler_capsule(), None))

@Handler
def wrapped_handler(frame):
    handler(frame)
    extension = ctypes.cast(frame, ctypes.POINTER(ctypes.c_void_p))[1]
    metadata = ctypes.cast(extension, ctypes.POINTER(ctypes.c_void_p))[3]
    ctypes.cast(metadata, ctypes.POINTER(ctypes.c_int))[6] = 99

_core.create_xla_handler_capsule = lambda: jax.ffi.pycapsule(wrapped_handler)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "message"),
    [
        (DECLARE_UNSUPPORTED_VERSION, r"rejected fastdrop's XLA handler.*99"),
        ("jax.devices()" + DECLARE_UNSUPPORTED_VERSION, r"rejected fastdrop's XLA handler.*99"),
        ("jax.__version_info__ = (0, 11, 1)", r"0\.11\.2 or later"),
    ],
    ids=["ffi_version", "ffi_version_after_backend_initialization", "old_jax"],
)
def test_import_rejects_unsupported_jax(setup, message):
    result = run_python("-c", f"import jax\n{setup}\nimport fastdrop.jax", check=False)
    assert re.search(f"ImportError.*{message}", result.stderr), result.stderr


def test_handler_rejects_call_from_other_version():
    call_without_attributes = jax.ffi.ffi_call("fastdrop", jax.typeof(X))
    with pytest.raises(Exception, match="another version of fastdrop"):
        call_without_attributes(X).block_until_ready()


@pytest.mark.parametrize(
    "function",
    [
        jax.value_and_grad(lambda x, key: (dropout(key, x) * x).sum()),
        lambda x, key: bernoulli(key, 0.3, x.shape),
    ],
    ids=["dropout", "bernoulli"],
)
def test_custom_calls_are_in_named_scope(function):
    program = jax.jit(function).lower(X, KEY).compile().as_text()
    operation_names = re.findall(r'custom-call\(.*op_name="(.*?)"', program)
    assert operation_names
    assert all("/fastdrop/" in name for name in operation_names)
