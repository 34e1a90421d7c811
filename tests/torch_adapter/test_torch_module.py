"""`fastdrop.torch.Dropout` as an `nn.Module`: arguments, pickles and quantization."""

import pickle

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.testing import assert_close
from torch_helpers import get_module_namespace, ignore_torch_warnings

import fastdrop.torch as fdt

pytestmark = ignore_torch_warnings


@pytest.mark.parametrize(
    ("options", "expected_repr"),
    [
        (dict(p=0.2, shared_axes=1), "p=0.2, inplace=False, shared_axes=(1,)"),
        (
            dict(keep_prob=0.75, mode="classic"),
            "p=0.25, inplace=False, mode='classic', shared_axes=()",
        ),
    ],
)
def test_module_survives_pickle(options, expected_repr):
    module = pickle.loads(pickle.dumps(fdt.Dropout(**options).eval()))
    assert isinstance(module, nn.Dropout)
    assert repr(module) == f"Dropout({expected_repr})"
    assert not module.training


def test_module_rejects_bad_arguments():
    with pytest.raises(ValueError, match=r"p is 1\.5"):
        fdt.Dropout(1.5)
    with pytest.raises(ValueError, match="mode is 'other'"):
        fdt.Dropout(mode="other")
    with pytest.raises(TypeError, match="Parameter that requires a gradient"):
        fdt.Dropout(nn.Parameter(torch.tensor(0.5)))


@pytest.mark.parametrize("training", [False, True])
def test_module_in_fx_quantization(implementation, training):
    dropout = get_module_namespace(implementation).Dropout()
    model, x = nn.Sequential(nn.Linear(8, 8), dropout, nn.Linear(8, 8)).eval(), torch.randn(64, 8)
    expected = model(x)
    prepared = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping(), (x,))
    assert_close(prepared(x), expected)
    converted = quantize_fx.convert_fx(prepared).train(training)
    assert_close(converted(x), expected, atol=0.1, rtol=0)


@pytest.mark.parametrize("options", [dict(shared_axes=0), dict(mode="classic")], ids=str)
def test_module_options_in_fx_quantization(options):
    dropout = fdt.Dropout(**options)
    model, x = nn.Sequential(nn.Linear(8, 8), dropout, nn.Linear(8, 8)).eval(), torch.randn(64, 8)
    expected = model(x)
    prepared = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping(), (x,))
    assert_close(prepared(x), expected)
    assert_close(quantize_fx.convert_fx(prepared)(x), expected, atol=0.1, rtol=0)


def test_converted_qat_module_in_training_mode(implementation):
    dropout = get_module_namespace(implementation).Dropout()
    stubs = quantization.QuantStub(), quantization.DeQuantStub()
    model, x = nn.Sequential(stubs[0], nn.Linear(8, 8), dropout, stubs[1]), torch.randn(64, 8)
    model.qconfig = quantization.get_default_qat_qconfig()
    expected = model.eval()(x)
    prepared = quantization.prepare_qat(model.train())
    prepared(x)
    assert_close(quantization.convert(prepared).train()(x), expected, atol=0.1, rtol=0)
