"""Activation checkpointing and dispatch modes."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from torch_helpers import ignore_torch_warnings

pytestmark = ignore_torch_warnings


def make_selective_options(saved_operators):
    context_fn = partial(create_selective_checkpoint_contexts, saved_operators)
    return dict(use_reentrant=False, context_fn=context_fn)


CHECKPOINT_OPTIONS = {
    "reentrant": dict(use_reentrant=True),
    "non_reentrant": dict(use_reentrant=False),
    "selective_save_bmm": make_selective_options([torch.ops.aten.bmm.default]),
    "selective_save_nothing": make_selective_options([]),
}


@pytest.mark.parametrize(
    ("variant", "pass_under_mode"),
    [
        ("reentrant", None),
        ("reentrant", "forward"),
        ("reentrant", "backward"),
        ("non_reentrant", None),
        ("non_reentrant", "forward"),
        ("non_reentrant", "backward"),
        ("selective_save_bmm", None),
        ("selective_save_nothing", "forward"),
    ],
)
def test_checkpoint_with_dispatch_mode_in_one_pass(module_under_test, variant, pass_under_mode):
    def create_mode(pass_name):
        return FlopCounterMode(display=False) if pass_name == pass_under_mode else nullcontext()

    x = module_under_test.make_input().requires_grad_()
    with create_mode("forward"):
        # The derivative of sinh needs the recomputed output, so a different mask would show.
        output = checkpoint(lambda x: module_under_test(x).sinh(), x, **CHECKPOINT_OPTIONS[variant])
    with create_mode("backward"):
        output.sum().backward()
    expected = module_under_test.build_reference_function(output)(x).sinh()
    assert_close(x.grad, torch.autograd.grad(expected.sum(), x)[0])


def test_flop_counter_counts_matrix_products(module_under_test):
    x = module_under_test.make_input().requires_grad_()
    with FlopCounterMode(display=False) as actual:
        output = module_under_test(x)
        output.sum().backward()
    with FlopCounterMode(display=False) as expected:
        module_under_test.build_reference_function(output)(x).sum().backward()
    assert actual.get_total_flops() == expected.get_total_flops()


def test_dispatch_mode_in_inference_mode(module_under_test):
    x = module_under_test.make_input()
    with torch.inference_mode(), FlopCounterMode(display=False):
        output = module_under_test(x)
    assert_close(output, module_under_test.build_reference_function(output)(x))
