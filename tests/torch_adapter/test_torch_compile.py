"""What torch.compile makes of fastdrop's operators."""

import pytest
import torch
from torch.testing import assert_close
from torch_helpers import (
    count_saved_bytes,
    get_functional_namespace,
    get_profiler_event_names,
    ignore_torch_warnings,
    peek_mask,
)

import fastdrop.torch as fdt

pytestmark = ignore_torch_warnings


@pytest.mark.slow
def test_inductor_with_fallback_random_gives_eager_mask(fastdrop_implementation, compile_function):
    dropout = get_functional_namespace(fastdrop_implementation).dropout
    with torch._inductor.config.patch(fallback_random=True):
        compiled = compile_function(lambda x: dropout(x, 0.5), dynamic=True, backend="inductor")
        for size in (100, 10_000):
            x = torch.ones(size, requires_grad=True)
            compiled(x)
            expected = 2.0 * peek_mask(0.5, x.shape)
            assert torch.equal(compiled(x), expected)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_graph_calls_the_kernel(fastdrop_implementation, grad_mode, compile_function):
    x = torch.ones(100, requires_grad=True)
    dropout = get_functional_namespace(fastdrop_implementation).dropout
    compiled = compile_function(lambda x: dropout(x, 0.5))
    with grad_mode():
        compiled(x)
        assert "fastdrop::dropout_forward" in get_profiler_event_names(lambda: compiled(x))


@pytest.mark.needs_enable
def test_compiled_native_dropout_returns_its_mask(compile_function):
    x = torch.ones(100, requires_grad=True)
    compiled = compile_function(lambda x: torch.native_dropout(x, 0.5, True))
    y, mask = compiled(x)
    assert torch.equal(y, 2.0 * mask)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert "fastdrop::dropout_forward" in get_profiler_event_names(lambda: compiled(x))


def test_compiled_dropout_saves_only_the_key(fastdrop_implementation, compile_function):
    x = torch.ones(10_000, requires_grad=True)
    dropout = get_functional_namespace(fastdrop_implementation).dropout
    compiled = compile_function(lambda x: dropout(x, 0.5))
    compiled(x)
    assert count_saved_bytes(lambda: compiled(x)) == 32


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_compiled_vmap_follows_randomness(implementation, randomness, compile_function):
    dropout = get_functional_namespace(implementation).dropout
    x = torch.ones(3, 500, requires_grad=True)
    y = compile_function(torch.vmap(lambda row: dropout(row, 0.5), randomness=randomness))(x)
    assert y.unique().tolist() == [0, 2]
    assert torch.equal(y[0], y[1]) == (randomness == "same")
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_compiled_dropout_follows_changing_p(implementation, compile_function):
    dropout = get_functional_namespace(implementation).dropout
    compiled = compile_function(lambda x, p: dropout(x, p))
    for p in (0.5, 0.75, 0.2):
        assert_close(compiled(torch.ones(500), p).unique(), torch.tensor([0, 1 / (1 - p)]))


def test_compiled_dropout_with_data_dependent_size(implementation, compile_function):
    dropout = get_functional_namespace(implementation).dropout
    x = torch.tensor([1.0, -1.0] * 100, requires_grad=True)
    y = compile_function(lambda x: dropout(x[x > 0], 0.5))(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0][::2], y)


@pytest.mark.before_enable
def test_compiled_function_called_directly(compile_function):
    assert compile_function(fdt.dropout)(torch.ones(99)).unique().tolist() == [0, 2]


@pytest.mark.before_enable
@pytest.mark.parametrize("relu", [False, True])
def test_operators_pass_opcheck(relu):
    x, bias = torch.randn(3, 4, 5, 6).contiguous(memory_format=torch.channels_last), torch.randn(6)
    key, operators = torch.tensor([1, 2, 3, 4]), torch.ops.fastdrop
    settings = key, 0.3, [3, 4, 5, 6], "inverted", False, True, relu, None, 0, None
    calls = [(operators.dropout_forward, (x, bias, x + 1, *settings))]
    if not relu:
        calls += [
            (operators.dropout_backward, (x, *settings)),
            (operators.generate_mask, ([0, 2, 3, 1], *settings)),
            (operators.create_key, ([1, 2, 3, 4],)),
            (operators.keyed_dropout, (x.clone().requires_grad_(), bias, None, *settings)),
        ]
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}
