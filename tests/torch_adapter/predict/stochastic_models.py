"""A small model for each way to make a random draw. All take inputs of shape (4, 6, 8)."""

import random

import numpy as np
import torch
from predict_helpers import FunctionModule
from torch import nn
from torch.nn import functional as F

import fastdrop.torch as fdt


class DropPath(nn.Module):
    """Stochastic depth, with a mask from `bernoulli_` or from `rand`."""

    def __init__(self, p, *, uses_rand=False):
        super().__init__()
        self.keep_prob, self.uses_rand = 1 - p, uses_rand

    def forward(self, x):
        if not self.training:
            return x
        if self.uses_rand:
            return x * (self.keep_prob + torch.rand(len(x), 1, 1)).floor_() / self.keep_prob
        return x * x.new_empty(len(x), 1, 1).bernoulli_(self.keep_prob).div_(self.keep_prob)


class Block(nn.Module):
    """Dropout in a class whose name does not reveal it."""

    def __init__(self, p):
        super().__init__()
        self.p = p

    def forward(self, x):
        return x * (torch.rand_like(x) > self.p) if self.training else x


def create_transformer(model_type, attention="sdpa", **settings):
    import transformers

    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=9, initializer_range=0.5, **settings
    )
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    encoder = model.encoder if config.is_encoder_decoder else model
    return FunctionModule(
        lambda m, x: m.encoder(inputs_embeds=x).last_hidden_state, encoder=encoder
    )


def create_gpt2(attention, p):
    sizes = dict(n_embd=8, n_head=2, n_layer=2, resid_pdrop=0.0, embd_pdrop=0.0)
    return create_transformer("gpt2", attention, attn_pdrop=p, **sizes)


def create_distilbert(p):
    sizes = dict(dim=8, hidden_dim=8, n_heads=2, n_layers=2)
    return create_transformer("distilbert", dropout=0.0, attention_dropout=p, **sizes)


def create_bart(p, dropout=0.0):
    sizes = dict(d_model=8, encoder_layers=3, decoder_layers=0, encoder_ffn_dim=8, init_std=0.5)
    return create_transformer(
        "bart", encoder_attention_heads=2, encoder_layerdrop=p, dropout=dropout, **sizes
    )


def create_patch_dropout(p):
    from timm.layers import PatchDropout

    return PatchDropout(p, num_prefix_tokens=0)


def between_linear_layers(create_layer):
    return lambda p: nn.Sequential(nn.Linear(8, 8), create_layer(p), nn.Linear(8, 8))


def from_function(function):
    return lambda p: FunctionModule(function, p=p)


def run_packed_rnn(m, x):
    sequences = nn.utils.rnn.pack_padded_sequence(x, [6, 5, 5, 2], batch_first=True)
    return m.rnn(sequences)[0].data


def attend(m, x):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=m.p if m.training else 0.0)


def discard_inplace_result(m, x):
    x = x + 1
    F.dropout(x, m.p, m.training, inplace=True)
    return x


def drop_edges(m, x):
    """Sum over the edges of a complete graph, with each edge dropped as in `dropout_edge`."""
    edges = torch.cartesian_prod(torch.arange(6), torch.arange(6)).T
    if m.training:
        edges = edges[:, torch.rand(edges.size(1)) >= m.p]
    return torch.zeros_like(x).index_add_(1, edges[0], x[:, edges[1]])


def fill_masked(m, x):
    return x.masked_fill(torch.empty_like(x).bernoulli_(m.p).bool(), 0) if m.training else x


def create_hook_dropout(p):
    layer = nn.Linear(8, 8)
    layer.register_forward_hook(lambda m, _, y: y * (torch.rand_like(y) > p) if m.training else y)
    return nn.Sequential(nn.Identity(), layer, nn.Identity())


# These models can run under vmap.
VECTORIZABLE_MODELS = {
    "Dropout": between_linear_layers(nn.Dropout),
    "Dropout1d": between_linear_layers(nn.Dropout1d),
    "AlphaDropout": between_linear_layers(nn.AlphaDropout),
    "FeatureAlphaDropout": between_linear_layers(nn.FeatureAlphaDropout),
    "F.dropout": from_function(lambda m, x: F.dropout(x, m.p, training=m.training)),
    "torch.dropout": from_function(lambda m, x: torch.dropout(x, m.p, m.training)),
    "guarded call": from_function(lambda m, x: F.dropout(x, m.p) if m.training else x),
    "guarded layer": lambda p: FunctionModule(
        lambda m, x: m.dropout(x) if m.training else x, dropout=nn.Dropout(p)
    ),
    "one call disabled": from_function(
        lambda m, x: F.dropout(F.dropout(x, 0.9, training=False), m.p, m.training)
    ),
    "flag compared with True": from_function(
        lambda m, x: F.dropout(x, m.p) if m.training == True else x  # noqa: E712
    ),
    "rate times flag": from_function(lambda m, x: F.dropout(x, m.p * m.training)),
    "other rate in evaluation": from_function(
        lambda m, x: F.dropout(x, m.p if m.training else m.p / 2)
    ),
    "flag of another module": lambda p: FunctionModule(
        lambda m, x: F.dropout(x, p) if m.linear.training else x,
        linear=nn.Linear(8, 8),
    ),
    "temporary layer": from_function(lambda m, x: nn.Dropout(m.p).train(m.training)(x)),
    "rand_like mask": between_linear_layers(Block),
    "Gaussian dropout": from_function(
        lambda m, x: x * (1 + m.p * torch.randn_like(x)) if m.training else x
    ),
    "DropPath from rand": between_linear_layers(lambda p: DropPath(p, uses_rand=True)),
    "forward hook": create_hook_dropout,
    "fastdrop layer": between_linear_layers(fdt.Dropout),
    "fastdrop shared axes": between_linear_layers(lambda p: fdt.Dropout(p, shared_axes=1)),
    "fastdrop classic": between_linear_layers(lambda p: fdt.Dropout(p, mode="classic")),
    "fastdrop guarded": from_function(lambda m, x: fdt.dropout(x, m.p) if m.training else x),
    "fastdrop fused": from_function(
        lambda m, x: fdt.dropout(x, keep_prob=1 - m.p, training=m.training, relu=True, residual=x)
    ),
    "attention": from_function(attend),
    "MultiheadAttention": lambda p: FunctionModule(
        lambda m, x: m.attention(x, x, x)[0],
        attention=nn.MultiheadAttention(8, 2, p, batch_first=True),
    ),
    "TransformerEncoder": lambda p: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, p, batch_first=True), 2
    ),
    "Transformer": lambda p: FunctionModule(
        lambda m, x: m.transformer(x, x),
        transformer=nn.Transformer(8, 2, 1, 1, 16, p, batch_first=True),
    ),
    "GPT-2 sdpa": lambda p: create_gpt2("sdpa", p),
    "GPT-2 eager": lambda p: create_gpt2("eager", p),
    "DistilBERT": create_distilbert,
}

# vmap would give a wrong result for these, or cannot run them.
UNVECTORIZABLE_MODELS = {
    "in place": between_linear_layers(lambda p: nn.Dropout(p, inplace=True)),
    "in place on the input": lambda p: nn.Dropout(p, inplace=True),
    "in place with unused result": from_function(discard_inplace_result),
    "branch on data": from_function(
        lambda m, x: y if (y := F.dropout(x, m.p, m.training)).any() else x
    ),
    "LSTM": lambda p: FunctionModule(lambda m, x: m.rnn(x)[1][1], rnn=nn.LSTM(8, 8, 2, dropout=p)),
    "GRU": lambda p: FunctionModule(
        lambda m, x: m.rnn(x)[0], rnn=nn.GRU(8, 8, 2, dropout=p, bidirectional=True)
    ),
    "packed RNN": lambda p: FunctionModule(run_packed_rnn, rnn=nn.RNN(8, 8, 2, dropout=p)),
    "DropPath": between_linear_layers(DropPath),
    "masked_fill": from_function(fill_masked),
    "edge dropout": from_function(drop_edges),
    "Python generator": from_function(
        lambda m, x: x * (1 + m.p * random.gauss()) if m.training else x
    ),
    "NumPy generator": from_function(
        lambda m, x: x * torch.tensor(np.random.rand(8) > m.p) if m.training else x  # noqa: NPY002
    ),
    "BART LayerDrop": create_bart,
}

MODELS = VECTORIZABLE_MODELS | UNVECTORIZABLE_MODELS
