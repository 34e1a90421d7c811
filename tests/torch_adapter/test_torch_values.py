"""The values, masks and memory use of the function and of `enable()`."""

from functools import partial

import pytest
import torch
from helpers import assert_same_bits
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch_helpers import (
    FLOAT_DTYPES,
    LAYOUTS,
    count_saved_bytes,
    get_functional_namespace,
    get_module_namespace,
    ignore_torch_warnings,
    peek_mask,
    to_numpy,
)

import fastdrop as fd
import fastdrop.torch as fdt
from fastdrop import reference

pytestmark = ignore_torch_warnings

SHAPE = (5, 9, 41, 43)  # Large enough for several threads, and no multiple of a vector.


def make_positive_tensor(dtype):
    return (torch.rand(SHAPE) + 0.5).to(dtype)


@pytest.mark.raw_memory
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("thread_count", [1, 3])
def test_dropout_matches_reference(fastdrop_implementation, dtype, layout, thread_count, backend):
    torch.set_num_threads(thread_count)
    x, grad = (
        LAYOUTS[layout](make_positive_tensor(dtype)).requires_grad_(),
        make_positive_tensor(dtype),
    )
    keep_mask = peek_mask(0.3, x.shape).numpy()
    y = get_module_namespace(fastdrop_implementation).Dropout(0.3)(x)
    assert y.stride() == (x * 2).stride()
    assert_same_bits(to_numpy(y), reference.forward(to_numpy(x), keep_mask, 0.3)[0])
    for grad_output in (grad, LAYOUTS[layout](grad)):
        actual = torch.autograd.grad(y, x, grad_output, retain_graph=True)[0]
        assert_same_bits(
            to_numpy(actual), reference.backward(to_numpy(grad_output), keep_mask, 0.3)
        )


@pytest.mark.raw_memory
@pytest.mark.parametrize(("axes", "mask_shape"), [((2, -1), (4, 9, 1, 1)), (0, (1, 9, 13, 11))])
def test_shared_axes_match_reference(axes, mask_shape):
    x = torch.randn(4, 9, 13, 11)
    keep_mask = peek_mask(0.3, mask_shape).numpy()
    y = fdt.Dropout(0.3, shared_axes=axes)(x)
    assert_same_bits(y.numpy(), reference.forward(x.numpy(), keep_mask, 0.3)[0])


@pytest.mark.parametrize("requires_grad", [False, True])
def test_dropped_nan_is_zero_unless_enabled(fastdrop_implementation, requires_grad):
    x = torch.tensor([torch.nan, torch.inf] * 100, requires_grad=requires_grad)
    keep_mask = peek_mask(0.5, x.shape)
    is_function = fastdrop_implementation == "function"
    expected = torch.where(keep_mask, x, 0) if is_function else x * keep_mask
    y = get_functional_namespace(fastdrop_implementation).dropout(x)
    assert_close(y, expected, equal_nan=True)
    if requires_grad:
        assert_close(torch.autograd.grad(y, x, x)[0], expected, equal_nan=True)


def test_dropout_saves_no_tensor(fastdrop_implementation):
    x = torch.ones(10_000, requires_grad=True)
    dropout = get_functional_namespace(fastdrop_implementation).dropout
    assert count_saved_bytes(lambda: dropout(x)) == 0
    assert count_saved_bytes(lambda: dropout(x.clone(), inplace=True)) == 0


def test_inplace_dropout_allocates_only_the_key(fastdrop_implementation):
    x = torch.ones(10_000, requires_grad=True).clone()
    with torch.profiler.profile(profile_memory=True) as profile:
        get_functional_namespace(fastdrop_implementation).dropout(x, inplace=True)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100


@pytest.mark.raw_memory
def test_dropout_rejects_freed_storage(fastdrop_implementation):
    x = torch.ones(1000)
    x.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        get_functional_namespace(fastdrop_implementation).dropout(x)


def test_dropout_returns_input_when_nothing_drops(fastdrop_implementation):
    x = torch.ones(5)
    assert get_module_namespace(fastdrop_implementation).Dropout().eval()(x) is x
    assert get_functional_namespace(fastdrop_implementation).dropout(x, 0) is x


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "no axis 2", dict(shared_axes=2)),
        (ValueError, "mode is 'other'", dict(mode="other")),
        (TypeError, "both p=0.1 and keep_prob", dict(p=0.1, keep_prob=0.9)),
        (ValueError, "key is -1", dict(key=-1)),
        (TypeError, "key is 1.0", dict(key=1.0)),
        (ValueError, r"bias has shape \(3,\).*\(4,\)", dict(bias=torch.ones(3))),
        (TypeError, "bias has type float", dict(bias=1.0)),
        (ValueError, r"residual has shape \(4,\).*\(3, 4\)", dict(residual=torch.ones(4))),
        (ValueError, "relu=True.*alpha", dict(relu=True, mode="alpha")),
    ],
)
def test_dropout_rejects_argument_without_side_effects(error, message, options, training):
    x, state = torch.ones(3, 4), torch.get_rng_state()
    with pytest.raises(error, match=message):
        fdt.dropout(x, training=training, inplace=True, **options)
    assert (x == 1).all()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "x", [nn.Parameter(torch.ones(3)), torch.ones(3, dtype=torch.bfloat16)], ids=["grad", "bf16"]
)
def test_numpy_dropout_error_names_the_adapter(x):
    with pytest.raises(TypeError, match=r"from torch.*fastdrop\.torch\.dropout"):
        fd.dropout(x)


# Each entry is a function with p = 0.25, its mode and its shared axes.
DROPOUT_FORMS = {
    "native_dropout": (lambda x: torch.native_dropout(x, 0.25, True)[0], "inverted", ()),
    "function": (partial(fdt.dropout, p=0.25), "inverted", ()),
    "inplace": (nn.Dropout(0.25, inplace=True), "inverted", ()),
    "nested": (lambda x: F.dropout(torch.nested.as_nested_tensor([x]), 0.25)[0], "inverted", ()),
    "vjp": (lambda x: torch.func.vjp(nn.Dropout(0.25), x)[0], "inverted", ()),
    "Dropout2d": (nn.Dropout2d(0.25), "inverted", (2, 3)),
    "AlphaDropout": (nn.AlphaDropout(0.25), "alpha", ()),
    "FeatureAlphaDropout": (nn.FeatureAlphaDropout(0.25), "alpha", (2, 3)),
    "inplace_alpha": (partial(F.alpha_dropout, p=0.25, training=True, inplace=True), "alpha", ()),
}


@pytest.mark.needs_enable
@pytest.mark.raw_memory
@pytest.mark.parametrize("form", DROPOUT_FORMS)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_every_form_has_one_mask_per_seed(form, grad_mode):
    function, mode, axes = DROPOUT_FORMS[form]
    x = torch.randn(4, 9, 5, 3)
    keep_mask = peek_mask(0.25, x.numpy().sum(axes, keepdims=True).shape).numpy()
    expected = reference.forward(x.numpy(), keep_mask, 0.25, mode=mode)[0]
    with grad_mode():
        y = function(x.requires_grad_().clone())
    assert_close(y.detach(), torch.from_numpy(expected))


@pytest.mark.needs_enable
@pytest.mark.parametrize("layer_type", [nn.LSTM, nn.GRU])
def test_recurrent_layer_uses_the_kernel(layer_type):
    model, x = layer_type(8, 16, 2, dropout=0.5), torch.randn(1, 1, 8)
    keep_mask = peek_mask(0.5, (16,))
    model(x)[0].sum().backward()
    assert torch.equal(model.weight_ih_l1.grad.any(0), keep_mask)


@pytest.mark.needs_enable
@pytest.mark.raw_memory
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_native_dropout_byte_mask_matches_reference(dtype, layout, backend):
    x = LAYOUTS[layout](make_positive_tensor(dtype)).requires_grad_()
    expected_mask = peek_mask(0.3, x.shape)
    y, mask = torch.native_dropout(x, 0.3, True)
    assert torch.equal(mask.view(torch.uint8), expected_mask.to(torch.uint8))
    assert_same_bits(to_numpy(y), reference.forward(to_numpy(x), expected_mask.numpy(), 0.3)[0])
    for grad in (x.detach(), x.detach().contiguous()):
        assert torch.equal(torch.autograd.grad(y, x, grad, retain_graph=True)[0], y)
