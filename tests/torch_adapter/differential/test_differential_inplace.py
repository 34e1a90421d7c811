"""Dropout with `inplace=True`."""

from functools import partial

import pytest
import torch
from torch_helpers import get_functional_namespace, ignore_torch_warnings

pytestmark = [ignore_torch_warnings, pytest.mark.raw_memory]


@pytest.fixture
def dropout_inplace(implementation):
    return partial(get_functional_namespace(implementation).dropout, inplace=True)


def test_inplace_on_view_modifies_base(dropout_inplace, device):
    leaf = torch.ones(40, 50, device=device, requires_grad=True)
    base = leaf * 1
    view, address = base[::2], base.data_ptr()
    assert dropout_inplace(view) is view
    assert base.data_ptr() == address
    assert base.unique().tolist() == [0, 1, 2]
    assert torch.equal(torch.autograd.grad(base.sum(), leaf)[0], base)


@pytest.mark.parametrize(
    "make_target",
    [
        pytest.param(lambda leaf: leaf, id="leaf"),
        pytest.param(lambda leaf: leaf[:300], id="view_of_leaf"),
        pytest.param(lambda leaf: (leaf * 1).split(250)[0], id="multi_output_view"),
        pytest.param(lambda leaf: leaf.detach()[:1].expand(500), id="expanded"),
    ],
)
def test_inplace_rejects_unwritable_tensor_without_writing(dropout_inplace, device, make_target):
    x = make_target(torch.ones(500, device=device, requires_grad=True))
    with pytest.raises(RuntimeError):
        dropout_inplace(x)
    assert (x == 1).all()


def test_inplace_rejects_inference_tensor(dropout_inplace, device):
    with torch.inference_mode():
        x = torch.ones(500, device=device)
    with pytest.raises(RuntimeError, match=r"[Ii]nference"):
        dropout_inplace(x)


def test_inplace_increments_version_counter(dropout_inplace, device):
    leaf = torch.ones(500, device=device, requires_grad=True)
    factor, exponential = torch.ones(500, device=device), leaf.exp()
    for output, saved_tensor in [(leaf * factor, factor), (exponential, exponential)]:
        dropout_inplace(saved_tensor)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


def test_inplace_on_copy_on_write_clone_preserves_source(dropout_inplace, device):
    source = torch.ones(500, device=device)
    dropout_inplace(source._lazy_clone())
    assert (source == 1).all()
