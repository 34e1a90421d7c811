"""Every private PyTorch name that the adapter uses, each with the reason why it is needed.

A PyTorch upgrade can break this file alone. A test keeps private names out of all others.
"""

import ctypes
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad

# One call each tells whether a tensor is a wrapper or lazy view, and whether any mode, transform or
# tracer is active in this thread. Public calls cover only some of those, and take far longer.
get_tensor_dispatch_keys = torch._C._dispatch_keys
get_thread_dispatch_keys = torch._C._dispatch_tls_local_include_set

# torch.func has no public test for an active transform, or for the tensors that it wraps.
are_transforms_active = torch._C._are_functorch_transforms_active
is_transform_wrapper = torch._C._functorch.is_functorch_wrapped_tensor

# `autograd.grad(is_grads_batched=True)` wraps gradients with the predecessor of torch.vmap.
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor

# Comparing `untyped_storage().data_ptr()` instead would materialize a copy-on-write tensor.
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]

# The public `record_function` costs microseconds even while no profiler runs.
is_profiler_enabled = torch._C._autograd._profiler_enabled
ProfilerEvent = torch._C._profiler._RecordFunctionFast

# A custom backward has no public way to see `retain_graph`.
is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph

# PyTorch's attention uses these: a softmax that gives 0 for a row of -inf, and a reshape whose
# result is not a view, so that `detach_()` accepts it.
safe_softmax = torch.ops.aten._safe_softmax.default
unsafe_view = torch.ops.aten._unsafe_view.default

# The fused derivative of softmax. Public operations would take three passes over the weights.
softmax_backward = torch._softmax_backward_data

# The fake, proxy and functional modes, which PyTorch keeps apart from the stack of users' modes.
_TRACING_MODE_KEYS = list(torch._C._TorchDispatchModeKey.__members__.values())


def is_tracing_mode_active() -> bool:
    """Return whether a dispatch mode that traces a graph is active in this thread."""
    return any(map(torch._C._get_dispatch_mode, _TRACING_MODE_KEYS))


def is_forward_ad_active() -> bool:
    """Return whether a `dual_level` is open. `unpack_dual` would cost a call per tensor."""
    return forward_ad._current_level >= 0


def has_plain_local_tensor(dtensor: Any) -> bool:
    """Return whether a DTensor wraps a base tensor, or the pending result of a collective.

    `to_local()` would record an autograd node, and the class of pending results is private.
    """
    collectives = sys.modules["torch.distributed._functional_collectives"]
    local_types = Tensor, torch.nn.Parameter, collectives.AsyncCollectiveTensor
    return type(dtensor._local_tensor) in local_types


def wrap_like_dtensor[DTensor: Tensor](local_tensor: Tensor, dtensor: DTensor) -> DTensor:
    """Return `local_tensor` as a DTensor with the metadata of `dtensor`, outside autograd.

    `DTensor.from_local` takes a third as long as dropout of a million elements.
    """
    return type(dtensor)(local_tensor, dtensor._spec, requires_grad=False)  # type: ignore[attr-defined,call-overload,no-any-return]


def _get_address_from_storage(tensor: Tensor) -> int:
    storage_address: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return storage_address + int(tensor.storage_offset()) * tensor.itemsize


# `data_ptr()` materializes a copy-on-write tensor, and PyTorch 2.11 lacks `const_data_ptr()`.
get_read_only_address: Callable[[Tensor], int] = getattr(
    Tensor, "const_data_ptr", _get_address_from_storage
)


def get_parallel_for_address() -> int:
    """Return the address of `torch_parallel_for`, a stable C function without a Python binding."""
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0


def call_without_python_dispatcher(operator: Any, key: DispatchKey, *arguments: Any) -> Any:
    """Call the C++ kernel for `key`, which a `py_impl` has no public way to fall back to."""
    return operator._op_dk(key, *arguments)


def assume_constant_result[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `torch.compiler.assume_constant_result`, which takes seconds to import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def disable_dynamo[Function: Callable[..., Any]](function: Function) -> Function:
    """Keep Dynamo from starting to compile in `function` or its callees.

    It can still be inlined into a graph. `torch.compiler.disable` would break the graph, take
    seconds to import Dynamo, and slow each call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


@assume_constant_result
def is_compiling_without_export() -> bool:
    """Return whether `torch.compile` is tracing in this thread.

    `torch.compiler.is_compiling()` is also true in all other threads, and during an export.
    """
    tracer_module = sys.modules.get("torch._dynamo.symbolic_convert")
    frame = getattr(getattr(tracer_module, "tls", None), "current_tx", None)
    return frame is not None and not frame.export and not torch.compiler.is_exporting()


# `predict` inspects tensors in module hooks, while its own function mode is active. A mode has no
# public way to be suspended.
disable_torch_function = torch._C.DisableTorchFunction


def get_own_parameters(module: torch.nn.Module) -> Collection[Tensor | None]:
    """Like `module.parameters(recurse=False)`, whose generators take ten times as long."""
    return module._parameters.values()


def get_own_buffers(module: torch.nn.Module) -> Collection[Tensor | None]:
    """Like `module.buffers(recurse=False)`, whose generators take ten times as long."""
    return module._buffers.values()


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Return whether `module` has a forward hook or pre-hook, which no public call lists."""
    return bool(module._forward_hooks or module._forward_pre_hooks)
