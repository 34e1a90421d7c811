"""After `enable()`, unmodified models run blockwise attention."""

from functools import partial

import pytest
import torch
from attention_helpers import compute_output_and_grads
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch_helpers import count_saved_bytes, ignore_torch_warnings

pytestmark = [ignore_torch_warnings, pytest.mark.needs_enable]


def create_multihead_attention():
    layer = nn.MultiheadAttention(8, 2, 0.1, batch_first=True)
    return lambda x: layer(x, x, x, need_weights=False)[0]


def create_hugging_face_model(model_type, **config_options):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, vocab_size=9, **config_options)
    model = transformers.AutoModel.from_config(config, attn_implementation="sdpa").train()
    return lambda x: model(inputs_embeds=x).last_hidden_state


def run_math_attention(*arguments, **options):
    """PyTorch's unfused attention, whose `aten.dropout` call gets fastdrop's mask."""
    return torch.ops.aten._scaled_dot_product_attention_math(*arguments, **options)[0]


@pytest.mark.parametrize(
    "create_model",
    [
        pytest.param(create_multihead_attention, id="MultiheadAttention"),
        pytest.param(
            partial(nn.TransformerEncoderLayer, 8, 2, 8, batch_first=True),
            id="TransformerEncoderLayer",
        ),
        pytest.param(
            partial(create_hugging_face_model, "gpt2", n_embd=8, n_head=2, n_layer=1),
            id="GPT-2",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            partial(
                create_hugging_face_model,
                "distilbert",
                dim=8,
                hidden_dim=8,
                n_heads=2,
                n_layers=1,
                max_position_embeddings=1000,
            ),
            id="DistilBERT",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_model_saves_no_weights_and_matches_math_backend(create_model, monkeypatch):
    model, x = create_model(), torch.randn(1, 1000, 8, requires_grad=True)
    assert count_saved_bytes(lambda: model(x)) < 1_500_000
    actual = compute_output_and_grads(model, [x])

    monkeypatch.setattr(F, "scaled_dot_product_attention", run_math_attention)
    assert count_saved_bytes(lambda: model(x)) > 8_000_000
    assert_close(actual, compute_output_and_grads(model, [x]), atol=1e-4, rtol=1e-4)
