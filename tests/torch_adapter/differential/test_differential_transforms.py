"""The transforms of `torch.func`, uncompiled and compiled."""

from functools import partial

import pytest
import torch
from modules_under_test import assert_transform_matches_formula
from torch import func
from torch_helpers import get_functional_namespace, ignore_torch_warnings

pytestmark = ignore_torch_warnings


def apply_jvp(compute_loss):
    return lambda primal: func.jvp(compute_loss, (primal,), (primal,), has_aux=True)[1:]


def apply_vmap(compute_loss):
    def run_batch(coefficients):
        batch = torch.stack([coefficients, coefficients * 2])
        losses, outputs = torch.vmap(compute_loss, randomness="same")(batch)
        return losses, outputs[0]

    return run_batch


apply_jacrev = partial(func.jacrev, has_aux=True)
apply_jacfwd = partial(func.jacfwd, has_aux=True, randomness="same")
TRANSFORMS = {
    "grad": partial(func.grad, has_aux=True),
    "jvp": apply_jvp,
    "jacrev": apply_jacrev,
    "jacfwd(jacrev)": lambda compute_loss: apply_jacfwd(apply_jacrev(compute_loss)),
    "jacrev(jacfwd)": lambda compute_loss: apply_jacrev(apply_jacfwd(compute_loss)),
    "jvp(vmap)": lambda compute_loss: apply_jvp(apply_vmap(compute_loss)),
    "vmap(jacrev)": lambda compute_loss: apply_vmap(apply_jacrev(compute_loss)),
    "functionalize": func.functionalize,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_matches_formula(module_under_test, name):
    assert_transform_matches_formula(module_under_test, TRANSFORMS[name])


@pytest.mark.parametrize("name", ["grad", "jvp"])
def test_compiled_transform_matches_formula(module_under_test, compile_function, name):
    assert_transform_matches_formula(module_under_test, TRANSFORMS[name], wrap=compile_function)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_follows_randomness_argument(implementation, device, randomness):
    dropout = get_functional_namespace(implementation).dropout
    x = torch.ones(500, 3, device=device, requires_grad=True)
    output = torch.vmap(dropout, in_dims=1, out_dims=1, randomness=randomness)(x)
    assert torch.equal(torch.autograd.grad(output.sum(), x)[0], output)
    assert torch.equal(output[:, 0], output[:, 1]) == (randomness == "same")

    unbatched_x = torch.ones(500, device=device)
    rows = torch.vmap(lambda _: dropout(unbatched_x), randomness=randomness)(output.T)
    assert torch.equal(rows[0], rows[1]) == (randomness == "same")

    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(dropout)(x)
