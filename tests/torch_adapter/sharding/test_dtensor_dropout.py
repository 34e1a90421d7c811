"""Dropout on a DTensor equals dropout on the full tensor. Each `check_*` runs on four ranks."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from helpers import KEY, linux_only
from rank_pool import (
    forbid_communication,
    gather_tensors,
    get_mesh,
    run_forward_and_backward,
    shard_tensor,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_helpers import FLOAT_DTYPES, get_functional_namespace

import fastdrop.torch as fdt

pytestmark = [linux_only, pytest.mark.slow]

P = 0.3
# On four ranks, axis 0 has an empty shard, axis 1 a short one, and axis 2 has equal shards.
SHAPE = (3, 14, 8, 37)
PLACEMENTS = [
    *([Shard(axis)] for axis in range(4)),
    [Replicate()],
    [Shard(0), Shard(3)],
    [Shard(1), Shard(1)],
    [Shard(0), Shard(0)],
    [Replicate(), Shard(2)],
]
assert_equal = partial(assert_close, rtol=0, atol=0)


def make_input(shape=SHAPE, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def get_dropout(implementation):
    return partial(get_functional_namespace(implementation).dropout, p=P)


def check_all_placements(function, dtype=torch.float32):
    x, grad_output = make_input(dtype=dtype), torch.randn(SHAPE, dtype=dtype)
    expected = run_forward_and_backward(function, [x], grad_output)
    for placements in PLACEMENTS:
        arguments = [shard_tensor(x, placements)], shard_tensor(grad_output, placements)
        actual = run_forward_and_backward(function, *arguments)
        assert actual[0].placements == actual[1].placements == tuple(placements)
        assert_equal(gather_tensors(actual), expected)


def call_on_copy(function, x):
    copy = x * 1
    assert function(copy) is copy
    return copy


BUILTIN_FORMS = {
    "module": torch.nn.Dropout(P),
    "inplace": partial(call_on_copy, partial(F.dropout, p=P, inplace=True)),
    "channel": torch.nn.Dropout2d(P),
    "alpha": torch.nn.AlphaDropout(P),
    "channel_alpha": torch.nn.FeatureAlphaDropout(P),
}
FASTDROP_FORMS = {
    "module": fdt.Dropout(P),
    "inplace": partial(call_on_copy, partial(fdt.dropout, p=P, inplace=True)),
    "shared_axes": fdt.Dropout(P, shared_axes=(0, 2)),
    "alpha": fdt.Dropout(P, mode="alpha"),
    "classic": fdt.Dropout(keep_prob=0.8, mode="classic"),
    "classic_eval": fdt.Dropout(keep_prob=0.8, mode="classic").eval(),
    "key": partial(fdt.dropout, p=P, key=KEY),
    "relu": partial(fdt.dropout, p=P, relu=True),
}


@pytest.mark.needs_enable
@pytest.mark.parametrize("form", BUILTIN_FORMS)
def test_builtin_dropout_equals_full_tensor(ranks, form):
    ranks.run(check_all_placements, BUILTIN_FORMS[form])


@pytest.mark.parametrize("form", FASTDROP_FORMS)
def test_fastdrop_dropout_equals_full_tensor(ranks, form):
    ranks.run(check_all_placements, FASTDROP_FORMS[form])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[1:], ids=str)
def test_dropout_equals_full_tensor_in_each_dtype(ranks, fastdrop_implementation, dtype):
    ranks.run(check_all_placements, get_dropout(fastdrop_implementation), dtype)


def apply_and_square(dropout, x):
    return dropout(x).square()  # Its derivative needs the recomputed output.


def check_checkpoint(dropout, use_reentrant):
    function, x = partial(apply_and_square, dropout), make_input()
    expected = run_forward_and_backward(function, [x], torch.ones(SHAPE))[1]
    sharded = shard_tensor(x, [Shard(3)])
    torch.manual_seed(1)
    checkpoint(function, sharded, use_reentrant=use_reentrant).sum().backward()
    assert_equal(sharded.grad.full_tensor(), expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_dropout_in_checkpoint(ranks, fastdrop_implementation, use_reentrant):
    ranks.run(check_checkpoint, get_dropout(fastdrop_implementation), use_reentrant)


def check_without_gradients(dropout, grad_mode):
    x = torch.randn(SHAPE)
    with grad_mode():
        sharded = shard_tensor(x, [Shard(1)])
        torch.manual_seed(1)
        actual = dropout(sharded).full_tensor()
    torch.manual_seed(1)
    assert_equal(actual, dropout(x))


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode, nullcontext])
def test_dropout_without_gradients(ranks, fastdrop_implementation, grad_mode):
    ranks.run(check_without_gradients, get_dropout(fastdrop_implementation), grad_mode)


def split_into_partial_sums(tensor):
    """Return a `Partial` DTensor whose terms differ, but add up to `tensor` exactly."""
    mesh = get_mesh(1)
    owner_rank = torch.arange(tensor.numel()).view(tensor.shape) % mesh.size()
    local = tensor.detach() * (owner_rank == mesh.get_local_rank())
    return DTensor.from_local(local, mesh, [Partial()]).requires_grad_(tensor.requires_grad)


def place_tensor(tensor, placement):
    is_partial = placement == Partial()
    return split_into_partial_sums(tensor) if is_partial else shard_tensor(tensor, [placement])


def check_mixed_placements(function, context):
    x, grad_output = make_input(), torch.randn(SHAPE)
    expected = run_forward_and_backward(function, [x], grad_output)
    placements = [Shard(1), Shard(3), Replicate(), Partial()]
    for input_placement in placements:
        for grad_placement in placements:
            inputs = [place_tensor(x, input_placement)]
            grad = place_tensor(grad_output, grad_placement)
            with context():
                actual = run_forward_and_backward(function, inputs, grad)
            assert_equal(gather_tensors(actual), expected)


def test_dropout_needs_no_communication_for_any_gradient_placement(ranks, fastdrop_implementation):
    ranks.run(check_mixed_placements, get_dropout(fastdrop_implementation), forbid_communication)


@pytest.mark.parametrize("form", ["relu", "alpha", "inplace"])
def test_dropout_with_partial_input_and_any_gradient_placement(ranks, form):
    ranks.run(check_mixed_placements, FASTDROP_FORMS[form], nullcontext)


def apply_fused_dropout(x, bias, residual):
    return fdt.dropout(x, P, bias=bias, relu=True, residual=residual)


def check_fused_operands(dtype):
    inputs = [make_input(shape, dtype) for shape in (SHAPE, SHAPE[-1:], SHAPE)]
    grad_output = torch.randn(SHAPE, dtype=dtype)
    output, grad_x, grad_bias, *others = run_forward_and_backward(
        apply_fused_dropout, inputs, grad_output
    )
    for placements in PLACEMENTS:
        replicated = [Replicate()] * len(placements)
        for residual_placements in (placements, replicated):
            sharded = list(map(shard_tensor, inputs, [placements, replicated, residual_placements]))
            grad = shard_tensor(grad_output, placements)
            with forbid_communication():
                actual = run_forward_and_backward(apply_fused_dropout, sharded, grad)
            actual = gather_tensors(actual)
            actual_grad_bias = actual.pop(2)  # Its terms are added in another order.
            assert (actual_grad_bias - grad_bias).norm() < 4 * torch.finfo(
                dtype
            ).eps * grad_bias.norm()
            assert_equal(actual, [output, grad_x, *others])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fused_dropout_equals_full_tensor_without_communication(ranks, dtype):
    ranks.run(check_fused_operands, dtype)


def check_layouts_and_second_derivative(dropout):
    def compute_derivatives(x):
        torch.manual_seed(1)
        outputs = [dropout(x.transpose(1, 3)), dropout(x[..., ::2]), dropout(x[:1].expand(SHAPE))]
        loss = sum(output.square().sum() for output in outputs)
        grad = torch.autograd.grad(loss, x, create_graph=True)[0]
        flattened = outputs[1].view(-1, *outputs[1].shape[2:])  # This needs correct global strides.
        return *outputs, flattened, grad, torch.autograd.grad(grad.square().sum(), x)[0]

    x = make_input()
    actual = compute_derivatives(shard_tensor(x, [Shard(2)]))
    assert_close(gather_tensors(actual), compute_derivatives(x))


def test_dropout_of_views_to_second_order(ranks, fastdrop_implementation):
    ranks.run(check_layouts_and_second_derivative, get_dropout(fastdrop_implementation))


def check_pending_collective(dropout):
    x = torch.randn(SHAPE)
    pending = split_into_partial_sums(x).redistribute(placements=[Shard(2)], async_op=True)
    assert type(pending.to_local()) is not torch.Tensor
    torch.manual_seed(1)
    actual = dropout(pending).full_tensor()
    torch.manual_seed(1)
    assert_equal(actual, dropout(x))


def test_dropout_waits_for_pending_collective(ranks, fastdrop_implementation):
    ranks.run(check_pending_collective, get_dropout(fastdrop_implementation))


def check_submesh(dropout):
    mesh, x = DeviceMesh("cpu", [1, 3]), make_input()
    sharded = distribute_tensor(x.detach(), mesh, [Shard(1)], src_data_rank=None).requires_grad_()
    expected = run_forward_and_backward(dropout, [x], torch.ones(SHAPE))
    actual = run_forward_and_backward(dropout, [sharded], torch.ones_like(sharded))
    assert_equal(actual[-1], expected[-1])  # The generators of all ranks stay synchronized.
    if mesh.get_coordinate() is not None:
        assert_equal(gather_tensors(actual), expected)


def test_dropout_on_mesh_without_some_ranks(ranks, fastdrop_implementation):
    ranks.run(check_submesh, get_dropout(fastdrop_implementation))


def check_strided_shard(dropout):
    x, placements = make_input((16, 40)), [_StridedShard(0, split_factor=2), Shard(0)]
    sharded = shard_tensor(x, placements)
    output = dropout(sharded)
    assert output.placements == tuple(placements)
    output = output.full_tensor()
    assert 0.15 < (output == 0).float().mean() < 0.45
    assert_close(output, x * (output != 0) / (1 - P))
    assert_equal(fdt.dropout(sharded, P, key=KEY).full_tensor(), fdt.dropout(x, P, key=KEY))


def test_strided_shard_gets_builtin_dropout_unless_key_is_set(ranks, fastdrop_implementation):
    ranks.run(check_strided_shard, get_dropout(fastdrop_implementation))


def check_compiled(function, backend, dynamic):
    x, grad_output, placements = make_input((6, 10, 9)), torch.randn(6, 10, 9), [Shard(1)]
    expected = run_forward_and_backward(function, [x], grad_output)
    arguments = [shard_tensor(x, placements)], shard_tensor(grad_output, placements)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: function(x), backend=backend, dynamic=dynamic, fullgraph=True
    )
    with torch._inductor.config.patch(fallback_random=True):
        actual = run_forward_and_backward(compiled, *arguments)
    assert_equal(gather_tensors(actual), expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_dropout_equals_full_tensor(ranks, fastdrop_implementation, dynamic):
    ranks.run(check_compiled, get_dropout(fastdrop_implementation), "aot_eager", dynamic)


@pytest.mark.before_enable
@pytest.mark.parametrize("form", ["key", "relu", "shared_axes"])
def test_compiled_fastdrop_dropout_equals_full_tensor(ranks, form):
    ranks.run(check_compiled, FASTDROP_FORMS[form], "aot_eager", False)


@pytest.mark.needs_enable
@pytest.mark.parametrize("form", ["channel", "alpha"])
def test_compiled_builtin_dropout_equals_full_tensor(ranks, form):
    ranks.run(check_compiled, BUILTIN_FORMS[form], "aot_eager", False)


def check_shared_compile_cache(dropout):
    x = torch.randn(8, 50)
    sharded = shard_tensor(x, [Shard(0)])
    torch.compiler.reset()
    compiled = torch.compile(lambda x: dropout(x), fullgraph=True)
    # The ranks compile one after another, so each could load what its predecessor cached.
    for rank in range(torch.distributed.get_world_size()):
        if rank == torch.distributed.get_rank():
            with torch._inductor.config.patch(fallback_random=True):
                torch.manual_seed(1)
                output = compiled(sharded)
        torch.distributed.barrier()
    torch.manual_seed(1)
    assert_equal(output.full_tensor(), dropout(x))


def test_inductor_cache_is_not_shared_between_ranks(ranks, fastdrop_implementation):
    ranks.run(check_shared_compile_cache, get_dropout(fastdrop_implementation))
