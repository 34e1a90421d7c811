"""`torch.compile` and compiled autograd."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from modules_under_test import assert_matches_formula, create_module
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_helpers import ignore_torch_warnings

pytestmark = ignore_torch_warnings

TIMEOUT_SECONDS = 60


@pytest.mark.parametrize(
    "options", [{}, dict(dynamic=True), dict(backend="eager")], ids=["aot", "dynamic", "eager"]
)
def test_compiled_module_draws_new_mask_per_call(module_under_test, compile_function, options):
    compiled = compile_function(module_under_test, **options)
    outputs = [assert_matches_formula(module_under_test, compiled) for _ in range(2)]
    assert not torch.equal(*map(module_under_test.extract_mask, outputs))


def test_compiled_checkpoint(module_under_test, compile_function):
    checkpointed = partial(checkpoint, module_under_test, use_reentrant=False)
    assert_matches_formula(module_under_test, compile_function(checkpointed))


def test_compiled_autograd_of_eager_forward(module_under_test, compile_function):
    def backward(output, x, grad_output):
        with torch._dynamo.compiled_autograd._enable(compile_function()):
            output.backward(grad_output)
        return x.grad

    for _ in range(2):  # The second iteration reuses the graph with a new mask.
        assert_matches_formula(module_under_test, backward=backward)


def test_uncompiled_call_inside_compiled_function(module_under_test, compile_function):
    @compile_function(fullgraph=False)
    def backward(output, x, grad_output):
        output.backward(grad_output)
        return x.grad

    uncompiled = torch.compiler.disable(module_under_test, recursive=False)
    forward = compile_function(uncompiled, fullgraph=False)
    assert_matches_formula(module_under_test, forward, backward)


@pytest.mark.slow
def test_inductor_with_channels_last_inputs(implementation, device, compile_function):
    modules = [
        create_module(name, implementation, device)
        for name in ["inplace", "channel", "blockwise_attention"]
    ]
    inputs = [
        module.make_input().to(memory_format=torch.channels_last).requires_grad_()
        for module in modules
    ]

    @compile_function(backend="inductor")
    def run_modules():
        return [module(x) for module, x in zip(modules, inputs, strict=True)]

    def compute_grads(outputs):
        return torch.autograd.grad(sum(output.square().sum() for output in outputs), inputs)

    actual = run_modules()
    expected = [
        module.build_reference_function(output)(x)
        for module, x, output in zip(modules, inputs, actual, strict=True)
    ]
    assert_close(actual, expected)
    assert_close(compute_grads(actual), compute_grads(expected))


def test_eager_call_while_another_thread_compiles(module_under_test, compile_function):
    compilation_started, check_finished = threading.Event(), threading.Event()

    def blocking_backend(graph, _):
        compilation_started.set()
        check_finished.wait(TIMEOUT_SECONDS)
        return graph

    compiled = compile_function(lambda x: x + 1, backend=blocking_backend)
    with ThreadPoolExecutor() as pool:
        future = pool.submit(compiled, torch.ones(1))
        assert compilation_started.wait(TIMEOUT_SECONDS)
        try:
            assert_matches_formula(module_under_test)
        finally:
            check_finished.set()
        assert future.result() == 2
