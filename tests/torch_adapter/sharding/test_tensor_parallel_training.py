"""Training with tensor and sequence parallelism gives the same losses on 1, 2 and 4 processes."""

from contextlib import closing

import pytest
import torch
from helpers import linux_only
from rank_pool import RankPool, get_mesh, needs_builtin_head_sharding, shard_tensor
from torch import nn
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_helpers import get_functional_namespace, get_module_namespace

pytestmark = [linux_only, pytest.mark.slow]

BATCH_SIZE, SEQLEN, NUM_HEADS, MODEL_DIM = 2, 16, 4, 32
STEP_COUNT = 10


class TransformerBlock(nn.Module):
    def __init__(self, implementation, p):
        super().__init__()
        self.attention = get_functional_namespace(implementation).scaled_dot_product_attention
        self.dropout = get_module_namespace(implementation).Dropout(p)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(MODEL_DIM), nn.LayerNorm(MODEL_DIM)
        self.query, self.key, self.value, self.out = (
            nn.Linear(MODEL_DIM, MODEL_DIM) for _ in range(4)
        )
        self.up, self.down = (
            nn.Linear(MODEL_DIM, 2 * MODEL_DIM),
            nn.Linear(2 * MODEL_DIM, MODEL_DIM),
        )

    def forward(self, x):
        normalized = self.attention_norm(x)
        q, k, v = (
            projection(normalized).unflatten(-1, (NUM_HEADS, -1)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        heads = self.attention(q, k, v, dropout_p=self.dropout.p)
        x = x + self.dropout(self.out(heads.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(self.dropout(self.up(self.mlp_norm(x)).relu())))


def create_parallel_plan():
    """Without `use_local_output=False`, dropout would get plain tensors, and not DTensors."""
    columnwise = parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
    rowwise = parallel.RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    return {
        **dict.fromkeys(["attention_norm", "mlp_norm"], parallel.SequenceParallel()),
        **dict.fromkeys(["query", "key", "value", "up"], columnwise),
        **dict.fromkeys(["out", "down"], rowwise),
    }


@sdpa_kernel(SDPBackend.MATH)  # Without dropout, DTensor does not support the default CPU backend.
def train_transformer(implementation, p):
    model = nn.Sequential(*(TransformerBlock(implementation, p) for _ in range(2))).double()
    x, target = (
        shard_tensor(torch.randn(BATCH_SIZE, SEQLEN, MODEL_DIM, dtype=torch.float64), [Shard(1)])
        for _ in range(2)
    )
    for block in model:
        parallel.parallelize_module(block, get_mesh(1), create_parallel_plan())
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        loss = (model(x) - target).square().mean().redistribute(placements=[Replicate()])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def compute_losses(four_ranks, implementation, p):
    """Return the losses of each step on 1, 2 and 4 processes, as the rows of a tensor."""
    losses = []
    for world_size in (1, 2):
        with closing(RankPool(world_size, enabled=four_ranks.enabled)) as ranks:
            losses.append(ranks.run(train_transformer, implementation, p)[0])
    losses.append(four_ranks.run(train_transformer, implementation, p)[0])
    return torch.tensor(losses, dtype=torch.float64)


def test_losses_are_independent_of_world_size(ranks, fastdrop_implementation):
    losses = compute_losses(ranks, fastdrop_implementation, p=0.2)
    assert losses[0, -1] < 0.8 * losses[0, 0]
    assert (losses[1:] - losses[0]).abs().max() < 1e-12


@needs_builtin_head_sharding
@pytest.mark.builtin
@pytest.mark.before_enable
def test_builtin_losses_depend_on_world_size_only_with_dropout(ranks):
    losses = compute_losses(ranks, "builtin", p=0.0)
    assert (losses[1:] - losses[0]).abs().max() < 1e-12
    losses = compute_losses(ranks, "builtin", p=0.2)
    assert ((losses[1:] - losses[0]).abs().amax(1) > 1e-3).all()
