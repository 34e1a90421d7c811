"""`torch.bernoulli` and `Tensor.bernoulli_` after `enable()`."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from helpers import run_script
from torch_helpers import FLOAT_DTYPES, LAYOUTS, ignore_torch_warnings, peek_key, peek_mask

import fastdrop as fd

pytestmark = ignore_torch_warnings

# Each call samples into, or with the shape of, a tensor of 0.5s.
SAMPLERS = {
    "scalar": lambda x, **options: x.clone().bernoulli_(0.5, **options),
    "scalar_function": lambda x, **options: torch.bernoulli(x, 0.5, **options),
    "tensor": lambda x, **options: torch.empty_like(x).bernoulli_(x, **options),
    "tensor_function": torch.bernoulli,
    "out": lambda x, **options: torch.bernoulli(x, out=torch.empty(0), **options),
}


def sample_with_numpy(probabilities, shape):
    return torch.from_numpy(fd.bernoulli(probabilities.double().numpy(), shape, key=peek_key()))


@pytest.mark.needs_enable
@pytest.mark.raw_memory
@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, torch.bool], ids=str)
def test_scalar_bernoulli_fills_only_the_view(dtype):
    base = torch.ones((130, 128), dtype=dtype)
    view = base[2:, ::2].T
    expected = peek_mask(1.0 - 0.3, view.shape)
    assert view.bernoulli_(0.3) is view
    assert torch.equal(view, expected.to(dtype))
    assert (base == 0).sum() == (~expected).sum()
    assert base.resize_(10**5).numel() == 10**5
    assert view.bernoulli_(1).all()
    assert not view.bernoulli_(0).any()
    assert not view.bernoulli_(1e-30).any()


@pytest.mark.needs_enable
@pytest.mark.raw_memory
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_tensor_bernoulli_matches_numpy(dtype, layout, backend):
    torch.set_num_threads(3)
    probabilities = LAYOUTS[layout](torch.rand(5, 9, 41, 43).to(dtype))
    expected = sample_with_numpy(probabilities, probabilities.shape)
    assert torch.equal(torch.bernoulli(probabilities), expected.to(dtype))
    expected = sample_with_numpy(probabilities[0, :, :1], expected.shape)
    out = torch.empty_like(probabilities, dtype=torch.bool)
    assert torch.equal(out.bernoulli_(probabilities[0, :, :1]), expected)


@pytest.mark.needs_enable
@pytest.mark.raw_memory
@pytest.mark.parametrize("get_alias", [lambda x: x, lambda x: x.T, lambda x: x[0]])
def test_tensor_bernoulli_with_aliased_probabilities(get_alias):
    x = torch.rand(70, 70)
    expected = sample_with_numpy(get_alias(x), x.shape)
    assert torch.equal(x.bernoulli_(get_alias(x)), expected.float())


@pytest.mark.needs_enable
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_bernoulli_draws_key_from_generator(sampler):
    x = torch.full((500,), 0.5)
    torch.manual_seed(5)
    expected, generator = peek_mask(0.5, x.shape).float(), torch.Generator().manual_seed(5)
    state = torch.manual_seed(6).get_state()
    assert torch.equal(SAMPLERS[sampler](x, generator=generator), expected)
    assert not torch.equal(SAMPLERS[sampler](x, generator=generator), expected)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.needs_enable
def test_integer_bernoulli_has_the_float_mask():
    for p in (0.3, torch.rand(500)):
        integers, floats = (
            torch.empty(500, dtype=dtype).bernoulli_(p, generator=torch.Generator().manual_seed(1))
            for dtype in (torch.int32, torch.float32)
        )
        assert torch.equal(integers.float(), floats)


# The tests below run without `enable()` too, where PyTorch's own kernel is the control.


@pytest.mark.parametrize("p", [-0.1, 1.1, np.nan])
def test_bernoulli_rejects_invalid_probability(p):
    with pytest.raises(RuntimeError, match="expects p"):
        torch.empty(9).bernoulli_(p)
    with pytest.raises(RuntimeError, match="p_in"):
        torch.bernoulli(torch.tensor([0.5] * 200 + [p]))


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.empty(1).expand(9).bernoulli_(),
        lambda: torch.empty(1).expand(9).bernoulli_(torch.rand(9)),
        lambda: torch.empty(9).bernoulli_(torch.rand(8)),
        lambda: torch.empty(9).bernoulli_(torch.rand(2, 9)),
        lambda: torch.empty(9).bernoulli_(torch.ones(9, dtype=torch.int64)),
        lambda: torch.empty(9, dtype=torch.complex64).bernoulli_(torch.rand(9)),
    ],
    ids=["expanded_scalar", "expanded", "shape", "rank", "integer_p", "complex"],
)
def test_bernoulli_rejects_invalid_tensor(call):
    with pytest.raises(RuntimeError):
        call()


@pytest.mark.parametrize(
    "function",
    [*SAMPLERS.values(), lambda x: torch.native_dropout(x, 0.5, True), torch.nn.AlphaDropout()],
    ids=[*SAMPLERS, "native_dropout", "AlphaDropout"],
)
def test_empty_tensor_draws_nothing(function):
    state = torch.get_rng_state()
    function(torch.empty(0, 3))
    assert torch.equal(state, torch.get_rng_state())


def test_bernoulli_updates_version_and_gradient():
    leaf = torch.rand(9, requires_grad=True)
    assert torch.equal(torch.autograd.grad(torch.bernoulli(leaf).sum(), leaf)[0], torch.zeros(9))
    factor = torch.rand(9)
    product = leaf * factor
    factor.bernoulli_(torch.rand(9))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.needs_enable
@pytest.mark.slow
@pytest.mark.skipif(not find_spec("keras"), reason="needs Keras")
def test_keras_seeded_and_spatial_dropout_use_the_kernel():
    script = """
        import keras, torch, fastdrop.torch

        fastdrop.torch.enable()
        for layer in keras.layers.Dropout(0.5, seed=1), keras.layers.SpatialDropout2D(0.5):
            with torch.profiler.profile() as profile:
                y = layer(torch.ones(4, 3, 3, 50), training=True)
            names = {event.name for event in profile.events()}
            print("fastdrop::bernoulli_kernel" in names, y.unique().tolist())
    """
    assert run_script(script, KERAS_BACKEND="torch").splitlines() == ["True [0.0, 2.0]"] * 2
