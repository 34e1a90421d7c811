"""`key`, `keep_prob`, `mode` and the fused operands, against the NumPy reference."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from helpers import KEY, MODES, assert_same_bits, get_reference_mask, make_special_values
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torch_helpers import FLOAT_DTYPES, LAYOUTS, ignore_torch_warnings, to_numpy

import fastdrop as fd
import fastdrop.torch as fdt
from fastdrop import reference

pytestmark = ignore_torch_warnings


class TaggedTensor(torch.Tensor):
    pass


def call_under_dispatch_mode(function, x):
    with FlopCounterMode(display=False):
        return function(x)


# Each context selects another implementation.
CONTEXTS = {
    "eager": lambda function, x: function(x),
    "dispatch_mode": call_under_dispatch_mode,
    "vmap": lambda function, x: torch.vmap(function)(x[None])[0],
    "subclass": lambda function, x: function(x.as_subclass(TaggedTensor)).as_subclass(torch.Tensor),
}


def make_special_tensor(shape, dtype, seed):
    return torch.from_numpy(make_special_values(shape, "float64", seed)).to(dtype)


@pytest.mark.before_enable
@pytest.mark.raw_memory
@settings(max_examples=150)
@given(st.data())
def test_keyed_dropout_matches_reference(backend, data):
    def draw_choice(*choices):
        return data.draw(st.sampled_from(choices))

    torch.set_num_threads(draw_choice(1, 3))
    dtype, shape = (
        draw_choice(*FLOAT_DTYPES),
        draw_choice((2, 3, 5, 7), (3, 4, 8, 64), (5, 9, 41, 43)),
    )
    x, grad, residual = (
        LAYOUTS[draw_choice(*LAYOUTS)](make_special_tensor(shape, dtype, seed)) for seed in range(3)
    )
    bias = make_special_tensor(2 * shape[-1], dtype, 3)[:: draw_choice(1, 2)][: shape[-1]]
    operands = {"bias": draw_choice(None, bias), "residual": draw_choice(None, residual)}
    p, axes = draw_choice(0.3, 0.5, 0.0, 1.0), draw_choice((), (), (1,), (0, 3))
    config = {"mode": draw_choice(*MODES), "training": draw_choice(True, True, False)}
    relu = config["mode"] != "alpha" and draw_choice(False, True)
    dropout = partial(fdt.dropout, p=p, shared_axes=axes, relu=relu, key=KEY, **config, **operands)
    state = torch.get_rng_state()

    y = CONTEXTS[draw_choice(*CONTEXTS)](dropout, x.requires_grad_())

    mask_shape = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    arrays = {name: to_numpy(tensor) for name, tensor in operands.items() if tensor is not None}
    expected, mask = reference.forward(
        to_numpy(x), get_reference_mask(p, mask_shape), p, relu=relu, **config, **arrays
    )
    assert_same_bits(to_numpy(y), expected)
    actual_grad = to_numpy(torch.autograd.grad(y, x, grad)[0])
    assert_same_bits(actual_grad, reference.backward(to_numpy(grad), mask, p, **config))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("shape", [(), (0, 3), (300,)], ids=str)
@pytest.mark.parametrize("inplace", [False, True])
def test_keep_prob_and_key_match_numpy(shape, inplace):
    x = torch.randn(shape)
    expected = fd.dropout(x.numpy(), keep_prob=0.8, key=KEY)
    y = fdt.dropout(x, inplace=inplace, keep_prob=0.8, key=KEY)
    assert (y is x) == inplace
    np.testing.assert_array_equal(y.numpy(), expected, strict=True)


@pytest.mark.parametrize(
    "compiler", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiled_key_changes_without_recompiling(compiler, compile_function):
    x = torch.randn(300, requires_grad=True)
    compiled = compile_function(lambda x, key: fdt.dropout(x, 0.3, key=key), backend=compiler)
    for index, key in enumerate([KEY, KEY + 1, 2**128 - 1, 7, 2**64]):
        # The second call makes `key` symbolic.
        with torch.compiler.set_stance("fail_on_recompile") if index > 1 else nullcontext():
            y = compiled(x, key)
        assert torch.equal(y, fdt.dropout(x, 0.3, key=key))


@pytest.mark.parametrize(
    "record",
    [
        lambda module, x: torch.export.export(module, (x,)),
        lambda module, x: torch.export.export(module, (x,), strict=True),
        lambda module, x: make_fx(module)(x),
        lambda module, x: torch.fx.symbolic_trace(module),
    ],
    ids=["export", "strict_export", "make_fx", "symbolic_trace"],
)
def test_key_raises_in_export(record):
    class KeyedDropout(torch.nn.Module):
        def forward(self, x):
            return fdt.dropout(x, key=1)

    with pytest.raises(Exception, match="key cannot be used in an export"):
        record(KeyedDropout(), torch.ones(9))


@pytest.mark.parametrize(
    "make_input",
    [
        lambda: torch.ones(3, dtype=torch.complex64),
        lambda: torch.ones(3).to_sparse(),
        lambda: torch.nested.as_nested_tensor([torch.ones(3)]),
    ],
    ids=["complex", "sparse", "nested"],
)
def test_key_raises_for_unsupported_tensor(make_input):
    with pytest.raises(TypeError, match="key requires a strided floating-point input"):
        fdt.dropout(make_input(), key=1)


def test_key_on_meta_device_gives_shape():
    y = fdt.dropout(torch.ones(3, 4, device="meta"), key=1)
    assert (y.device.type, y.shape) == ("meta", (3, 4))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("axes", [(), (1,)], ids=str)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("recorder", ["export", "strict_export", "symbolic_trace"])
def test_recorded_mode_matches_reference(recorder, mode, axes, training):
    x, module = torch.rand(200, 3) + 0.5, fdt.Dropout(0.25, mode=mode, shared_axes=axes)
    if recorder == "symbolic_trace":
        recorded = torch.fx.symbolic_trace(module.train(not training)).train(training)
    else:
        strict = recorder == "strict_export"
        recorded = torch.export.export(module.train(training), (x,), strict=strict).module()
        assert "fastdrop" not in recorded.code
    y = recorded(x)
    keep_mask = y[:, :1] > 0 if axes else y > 0
    assert 0.6 < keep_mask.float().mean() < 0.9 or not training
    expected = reference.forward(x.numpy(), keep_mask.numpy(), 0.25, mode=mode, training=training)[
        0
    ]
    assert_close(y, torch.from_numpy(expected))
