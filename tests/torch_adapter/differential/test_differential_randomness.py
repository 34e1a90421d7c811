"""Seeding, evaluation mode and concurrent calls."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from modules_under_test import assert_matches_formula
from torch.testing import assert_close
from torch_helpers import ignore_torch_warnings

pytestmark = ignore_torch_warnings


@pytest.mark.raw_memory
def test_mask_depends_only_on_seed(module_under_test):
    masks = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        masks.append(module_under_test.extract_mask(assert_matches_formula(module_under_test)))
    assert torch.equal(masks[0], masks[1])
    assert not torch.equal(masks[0], masks[2])


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode, nullcontext])
def test_mask_is_independent_of_grad_mode(module_under_test, grad_mode):
    x = module_under_test.make_input()
    torch.manual_seed(1)
    expected = module_under_test(x.clone().requires_grad_())
    torch.manual_seed(1)
    with grad_mode():
        assert_close(module_under_test(x.clone()), expected.detach())


def test_eval_mode_does_not_advance_generator(module_under_test):
    x = module_under_test.make_input()
    generator_state = torch.get_rng_state()
    module_under_test.eval()
    assert torch.equal(module_under_test(x), module_under_test(x))
    assert torch.equal(generator_state, torch.get_rng_state())


@pytest.mark.raw_memory
def test_concurrent_calls_get_distinct_masks(module_under_test):
    def draw_mask(_):
        output = assert_matches_formula(copy.deepcopy(module_under_test))
        return module_under_test.extract_mask(output).cpu().numpy().tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(draw_mask, range(8)))) == 8
