import pytest
import torch
from torch_helpers import get_functional_namespace, get_profiler_event_names, ignore_torch_warnings

pytestmark = ignore_torch_warnings


def test_profiler_shows_both_passes(fastdrop_implementation):
    x = torch.ones(100, requires_grad=True)
    dropout = get_functional_namespace(fastdrop_implementation).dropout
    names = get_profiler_event_names(lambda: dropout(x).sum().backward())
    assert {"fastdrop::forward_kernel", "fastdrop::backward_kernel"} <= names


@pytest.mark.needs_enable
@pytest.mark.parametrize(
    ("event_name", "function"),
    [
        ("mask_kernel", lambda x: x.bool().bernoulli_()),
        ("bernoulli_kernel", torch.bernoulli),
        ("select_kernel", lambda x: torch.ops.aten.native_dropout_backward(x, x > 0, 2.0)),
    ],
)
def test_profiler_shows_overridden_operator(event_name, function):
    assert f"fastdrop::{event_name}" in get_profiler_event_names(lambda: function(torch.ones(9)))
