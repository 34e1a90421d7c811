"""Without `key=` or `enable(cuda=True)`, CUDA tensors keep PyTorch's own kernels."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastdrop as fd
import fastdrop.torch as fdt

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.before_enable,
    pytest.mark.filterwarnings("ignore", "error:::fastdrop"),
]


def recompile_function(function):
    torch.compiler.reset()
    return torch.compile(function)


# Each takes the namespace `F` or `fdt`, and a tensor of shape (2, 4, 256, 32).
SCENARIOS = {
    "dropout": lambda namespace, x: namespace.dropout(x, 0.3),
    "in place": lambda namespace, x: namespace.dropout(x * 1, 0.3, inplace=True),
    "bfloat16": lambda namespace, x: namespace.dropout(x.bfloat16(), 0.3),
    "channels": lambda _, x: F.dropout2d(x, 0.3),
    "alpha": lambda _, x: F.alpha_dropout(x, 0.3, True),
    "native": lambda _, x: torch.native_dropout(x, 0.3, True)[0],
    "bernoulli": lambda _, x: x * torch.empty_like(x).bernoulli_(0.3),
    "attention": lambda namespace, x: namespace.scaled_dot_product_attention(
        x, x, x, None, 0.3, True
    ),
    "LSTM": lambda _, x: nn.LSTM(32, 8, 2, dropout=0.3).cuda()(x[0])[0],
    "encoder": lambda _, x: nn.TransformerEncoderLayer(32, 4, 16, 0.3).cuda()(x[0]),
    "vmap": lambda namespace, x: torch.vmap(
        lambda row: namespace.dropout(row, 0.3), randomness="different"
    )(x),
    "compiled": lambda namespace, x: recompile_function(lambda x: namespace.dropout(x, 0.3))(x),
    "compiled attention": lambda namespace, x: recompile_function(
        lambda x: namespace.scaled_dot_product_attention(x, x, x, None, 0.3)
    )(x),
}


def run_scenarios(namespace):
    """Return each scenario's output, its gradient, and the next draws of both generators."""
    results = {}
    for name, scenario in SCENARIOS.items():
        torch.manual_seed(0)
        x = torch.randn(2, 4, 256, 32, device="cuda", requires_grad=True)
        y = scenario(namespace, x)
        y.square().sum().backward()
        results[name] = y, x.grad, torch.rand(4, device="cuda"), torch.rand(4)
    return results


def check_plain_enable():
    expected = run_scenarios(F)
    torch.testing.assert_close(run_scenarios(fdt), expected, rtol=1e-4, atol=1e-4)
    fdt.enable()
    torch.testing.assert_close(run_scenarios(F), expected, rtol=1e-4, atol=1e-4)

    for transform in (lambda function: function, recompile_function):
        x = torch.ones(100_000, requires_grad=True)
        y = transform(lambda x: F.dropout(F.dropout(x, 0.5).cuda(), 0.5))(x)
        y.sum().backward()
        assert torch.equal(y.cpu(), x.grad)
        assert y.unique().tolist() == [0, 4]
        assert y.mean().item() == pytest.approx(1, abs=0.03)


@pytest.mark.slow
def test_plain_enable_keeps_builtin_cuda_results():
    # enable() is irreversible, so it runs in a subprocess.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(check_plain_enable).result()


def test_dropout_without_key_supports_shared_axes():
    y = fdt.dropout(torch.ones(1000, 5, device="cuda"), 0.5, shared_axes=1)
    assert torch.equal(y, y[:, :1].expand_as(y))
    assert y.unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    "create_module",
    [
        lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.Linear(8, 8)),
        lambda: nn.Sequential(nn.Linear(8, 8), fdt.Dropout(0.3), nn.Linear(8, 8)),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=True),
        lambda: nn.LSTM(8, 8, 2, dropout=0.3),
    ],
    ids=["builtin layer", "fastdrop layer", "encoder", "LSTM"],
)
def test_predict_on_cuda_matches_training_variance(create_module):
    torch.manual_seed(0)
    module, x = create_module().cuda(), torch.randn(3, 5, 8, device="cuda")

    def run_model(x):
        return module(x)[0]

    with torch.no_grad():
        expected = torch.stack([run_model(x) for _ in range(1000)]).var(0).mean().item()
    module.eval()
    rng_state = torch.cuda.get_rng_state()
    first, second = (fdt.predict(run_model, x, samples=1000, rng=1) for _ in range(2))
    assert first.var.mean() == pytest.approx(expected, rel=0.1)
    np.testing.assert_allclose(first.mean, second.mean, atol=1e-6)
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)


def test_numpy_dropout_rejects_cuda_tensor():
    with pytest.raises(TypeError, match=r"fastdrop\.torch"):
        fd.dropout(torch.ones(4, device="cuda"))
