"""PyTorch models for steps.py. Each `create_*_step` takes a dropout rate and returns a step."""

from collections.abc import Callable

import torch
from timing import Call
from torch import Tensor, nn
from torch.nn import functional as F

# The dimensions of the Cora citation graph.
NODE_COUNT = 2708
FEATURE_COUNT = 1433
EDGE_COUNT = 10_556
CLASS_COUNT = 7


def create_training_step(model: nn.Module, compute_loss: Callable[[], Tensor]) -> Call:
    """Return a function that runs the forward pass, the backward pass and one Adam update."""
    optimizer = torch.optim.Adam(model.train().parameters(), lr=1e-5, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    return run_step


def create_graph_loss(
    layers: nn.ModuleList, activation: Callable[[Tensor], Tensor], p: float
) -> Callable[[], Tensor]:
    """Return the loss of a two-layer graph network, with dropout before each layer."""
    features = torch.rand(NODE_COUNT, FEATURE_COUNT)
    edges = torch.randint(NODE_COUNT, (2, EDGE_COUNT))
    labels = torch.randint(CLASS_COUNT, (NODE_COUNT,))

    def compute_loss() -> Tensor:
        hidden = activation(layers[0](F.dropout(features, p), edges))
        return F.cross_entropy(layers[1](F.dropout(hidden, p), edges), labels)

    return compute_loss


def create_gcn_step(p: float, *, compiled: bool = False) -> Call:
    from torch_geometric.nn import GCNConv

    layers = nn.ModuleList(
        [GCNConv(FEATURE_COUNT, 16, cached=True), GCNConv(16, CLASS_COUNT, cached=True)]
    )
    compute_loss = create_graph_loss(layers, F.relu, p)
    compute_loss()  # Caches the normalized adjacency matrix, so that it is not compiled.
    return create_training_step(layers, torch.compile(compute_loss) if compiled else compute_loss)


def create_gat_step(p: float) -> Call:
    from torch_geometric.nn import GATConv

    layers = nn.ModuleList(
        [GATConv(FEATURE_COUNT, 8, heads=8, dropout=p), GATConv(64, CLASS_COUNT, dropout=p)]
    )
    return create_training_step(layers, create_graph_loss(layers, F.elu, p))


def create_transformer_step(p: float) -> Call:
    layer = nn.TransformerEncoderLayer(
        d_model=256, nhead=4, dim_feedforward=1024, dropout=p, batch_first=True
    )
    model = nn.TransformerEncoder(layer, num_layers=2)
    x = torch.randn(8, 256, 256)
    return create_training_step(model, lambda: model(x).square().mean())


def create_distilgpt2_step(p: float) -> Call:
    from transformers import AutoModelForCausalLM

    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], p)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False, **rates)
    tokens = torch.randint(1000, 20_000, (1, 1024))
    return create_training_step(model, lambda: model(tokens, labels=tokens).loss)


def create_distilbert_step(p: float) -> Call:
    from transformers import AutoModelForSequenceClassification

    rates = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], p)
    model = AutoModelForSequenceClassification.from_pretrained(
        "distilbert/distilbert-base-uncased", **rates
    )
    tokens, labels = torch.randint(1000, 20_000, (2, 512)), torch.tensor([0, 1])
    return create_training_step(model, lambda: model(tokens, labels=labels).loss)
