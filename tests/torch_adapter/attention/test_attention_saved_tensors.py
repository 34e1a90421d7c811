"""What callers may do to inputs, outputs and saved tensors between forward and backward."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from attention_helpers import (
    P,
    compute_output_and_grads,
    get_attention,
    make_attn_mask,
    make_inputs,
    parametrize_seqlen,
)
from torch.autograd.graph import allow_mutation_on_saved_tensors, saved_tensors_hooks
from torch.testing import assert_close
from torch_helpers import ignore_torch_warnings

pytestmark = [ignore_torch_warnings, parametrize_seqlen]

MASK_KINDS = ["bool", "additive", "learned"]


@pytest.fixture(params=["eager", "compiled"])
def attention(request, implementation, compile_function):
    function = get_attention(implementation)

    def attend(query, key, value, attn_mask=None):
        return function(query, key, value, attn_mask, P)

    return compile_function(attend) if request.param == "compiled" else attend


@pytest.fixture
def eager_attention(implementation):
    return partial(get_attention(implementation), dropout_p=P)


def assert_grads_within(actual, expected, relative_error):
    for actual_grad, expected_grad in zip(actual, expected, strict=True):
        assert (actual_grad - expected_grad).norm() < relative_error * expected_grad.norm()


def test_backward_with_hooks_that_cast_to_bfloat16(attention, seqlen):
    inputs = make_inputs(seqlen)
    expected = compute_output_and_grads(attention, inputs)
    with saved_tensors_hooks(lambda x: (x.bfloat16(), x.dtype), lambda pair: pair[0].to(pair[1])):
        assert_grads_within(compute_output_and_grads(attention, inputs), expected, 0.02)


@pytest.mark.parametrize("mask_kind", [*MASK_KINDS, "alibi"])
def test_backward_with_hooks_that_unpack_to_float32(eager_attention, mask_kind, seqlen):
    inputs, attn_mask = make_inputs(seqlen), make_attn_mask(mask_kind, seqlen)
    if mask_kind == "alibi":  # Its values are large, and only their small differences matter.
        attn_mask = 0.3 * torch.arange(1000, 1000 + seqlen).expand(seqlen, -1)
    forward = partial(eager_attention, attn_mask=attn_mask)
    expected = compute_output_and_grads(forward, inputs)
    with saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
        assert_grads_within(compute_output_and_grads(forward, inputs), expected, 0.02)


@pytest.mark.parametrize("mask_kind", ["bool", "additive"])
def test_backward_with_mask_from_inference_mode(attention, mask_kind, seqlen):
    inputs, attn_mask = make_inputs(seqlen), make_attn_mask(mask_kind, seqlen)
    with torch.inference_mode():
        cached_mask = attn_mask.clone()
    assert_close(
        compute_output_and_grads(partial(attention, attn_mask=cached_mask), inputs),
        compute_output_and_grads(partial(attention, attn_mask=attn_mask), inputs),
    )


@pytest.mark.parametrize("index", [0, 1], ids=["query", "key"])
def test_backward_with_input_from_inference_mode(eager_attention, index, seqlen):
    inputs = make_inputs(seqlen)
    constant = inputs.pop(index).detach()
    with torch.inference_mode():
        cached_constant = constant.clone()

    def forward(constant, *inputs):
        return eager_attention(*inputs[:index], constant, *inputs[index:])

    assert_close(
        compute_output_and_grads(partial(forward, cached_constant), inputs),
        compute_output_and_grads(partial(forward, constant), inputs),
    )


def assert_mutation_is_harmless(attention, leaves, mutate):
    """Check that `mutate(arguments)` after forward changes no gradient."""

    def forward(mutate, *differentiable_leaves):
        arguments = [leaf.clone() for leaf in leaves]
        output = attention(*arguments)
        mutate(arguments)
        return output

    differentiable_leaves = [leaf for leaf in leaves if leaf.requires_grad]
    assert_close(
        compute_output_and_grads(partial(forward, mutate), differentiable_leaves),
        compute_output_and_grads(partial(forward, lambda _: None), differentiable_leaves),
    )


@pytest.mark.parametrize("mask_kind", MASK_KINDS)
def test_backward_after_mutation_of_query_key_and_mask(attention, mask_kind, seqlen):
    def mutate(arguments):
        query, key, _, attn_mask = arguments
        query.zero_()
        key.zero_()
        attn_mask[0, 1] = False

    leaves = [*make_inputs(seqlen), make_attn_mask(mask_kind, seqlen)]
    assert_mutation_is_harmless(attention, leaves, mutate)


@pytest.mark.parametrize("mask_kind", MASK_KINDS)
def test_backward_after_mutation_that_autograd_cannot_see(eager_attention, mask_kind, seqlen):
    def mutate(arguments):
        for index in (0, 1, 3):
            arguments[index].detach().numpy()[...] = 0

    leaves = [*make_inputs(seqlen), make_attn_mask(mask_kind, seqlen)]
    assert_mutation_is_harmless(eager_attention, leaves, mutate)


def test_backward_after_mutation_of_half_precision_value(eager_attention, seqlen):
    leaves = make_inputs(seqlen, torch.bfloat16)
    assert_mutation_is_harmless(eager_attention, leaves, lambda arguments: arguments[2].zero_())


@pytest.mark.parametrize("mask_kind", ["bool", "additive"])
def test_backward_with_one_mask_buffer_refilled_for_each_call(eager_attention, mask_kind, seqlen):
    inputs, masks = make_inputs(seqlen), [make_attn_mask(mask_kind, seqlen) for _ in range(2)]
    buffer = torch.empty_like(masks[0])

    def refill_buffer(mask):
        buffer.numpy()[...] = mask.numpy()  # This does not increment the version counter.
        return buffer

    def forward(prepare_mask, *inputs):
        return sum(eager_attention(*inputs, prepare_mask(mask)) for mask in [*masks, masks[0]])

    assert_close(
        compute_output_and_grads(partial(forward, refill_buffer), inputs),
        compute_output_and_grads(partial(forward, torch.clone), inputs),
    )


@pytest.mark.parametrize("context", [nullcontext, allow_mutation_on_saved_tensors])
def test_backward_with_inplace_residual_connection(eager_attention, context, seqlen):
    def forward_inplace(x, memory):
        x = x * 1
        x += eager_attention(x, memory, memory)
        return x

    inputs = make_inputs(seqlen)[:2]
    expected = compute_output_and_grads(lambda x, y: x + eager_attention(x, y, y), inputs)
    with context():
        assert_close(compute_output_and_grads(forward_inplace, inputs), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("ndim", [2, 4])
def test_output_is_not_a_view(eager_attention, ndim, dtype, seqlen):
    inputs = [x[(0,) * (4 - ndim)] for x in make_inputs(2 * seqlen, dtype)]
    assert not eager_attention(*inputs).detach_().requires_grad


def test_backward_after_mutation_of_output(eager_attention, seqlen):
    inputs = make_inputs(seqlen)
    assert_close(
        compute_output_and_grads(lambda *inputs: eager_attention(*inputs).mul_(2), inputs),
        compute_output_and_grads(lambda *inputs: eager_attention(*inputs) * 2, inputs),
    )


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("mask_kind", ["bool", "additive"])
def test_copy_on_write_inputs_stay_shared(eager_attention, mask_kind, requires_grad, seqlen):
    sources = [x.detach() for x in [*make_inputs(seqlen), make_attn_mask(mask_kind, seqlen)]]
    clones = [source._lazy_clone() for source in sources]
    output = eager_attention(clones[0].requires_grad_(requires_grad), *clones[1:])
    if requires_grad:
        clones.append(torch.ones_like(output)._lazy_clone())
        output.backward(clones[-1])
    assert all(map(torch._C._is_cow_tensor, clones))


@pytest.mark.parametrize("reason", ["only_value_needs_grad", "transposed", "grouped", "broadcast"])
def test_backward_after_mutation_of_value_that_builtin_does_not_save(
    eager_attention, reason, seqlen
):
    query = torch.randn(2, 4, seqlen, 8, requires_grad=reason != "only_value_needs_grad")
    kv_batch_shape = {"grouped": (2, 2), "broadcast": (1, 4)}.get(reason, (2, 4))
    key, value = (torch.randn(*kv_batch_shape, seqlen, 8) for _ in range(2))
    if reason == "transposed":
        value = value.transpose(1, 2).contiguous().transpose(1, 2)
    assert_mutation_is_harmless(
        partial(eager_attention, enable_gqa=reason == "grouped"),
        [query, key, value.requires_grad_()],
        lambda arguments: arguments[2].zero_(),
    )
