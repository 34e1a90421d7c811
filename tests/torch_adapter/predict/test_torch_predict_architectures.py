"""Tiny random configurations of third-party architectures, compared with a training-mode loop."""

import numpy as np
import pytest
import torch
from predict_helpers import assert_equals_training_loop, compute_evaluation_output
from torch import nn
from torch_helpers import ignore_torch_warnings

import fastdrop.torch as fdt

pytestmark = [ignore_torch_warnings, pytest.mark.slow]

TOKENS = torch.randint(3, 30, (2, 7), generator=torch.Generator().manual_seed(0))
ENCODER_SIZES = dict(
    hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16
)
TEXT_SIZES = dict(vocab_size=32, pad_token_id=0, bos_token_id=1, eos_token_id=2, **ENCODER_SIZES)
SEQ2SEQ_SIZES = dict(
    vocab_size=32,
    pad_token_id=0,
    d_model=16,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=16,
    decoder_ffn_dim=16,
    encoder_layerdrop=0.3,
    decoder_layerdrop=0.3,
    dropout=0.1,
)


def create_random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


TEXT_INPUT = dict(input_ids=TOKENS, attention_mask=(torch.arange(7) < torch.tensor([[7], [5]])))
SEQ2SEQ_INPUT = dict(decoder_input_ids=TOKENS[:, :3], **TEXT_INPUT)
IMAGE_INPUT = dict(pixel_values=create_random(2, 3, 16, 16))

# Each value holds the settings of the configuration, and the model's input.
TRANSFORMERS = {
    "roberta": (TEXT_SIZES, TEXT_INPUT),
    "deberta-v2": (TEXT_SIZES, TEXT_INPUT),
    "modernbert": (
        dict(attention_dropout=0.1, mlp_dropout=0.1, cls_token_id=1, sep_token_id=2, **TEXT_SIZES),
        TEXT_INPUT,
    ),
    "llama": (dict(attention_dropout=0.2, **TEXT_SIZES), TEXT_INPUT),
    "mixtral": (
        dict(router_jitter_noise=0.1, num_local_experts=4, num_key_value_heads=1, **TEXT_SIZES),
        TEXT_INPUT,
    ),
    "opt": (dict(layerdrop=0.3, ffn_dim=16, word_embed_proj_dim=16, **TEXT_SIZES), TEXT_INPUT),
    "t5": (
        dict(vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2),
        SEQ2SEQ_INPUT,
    ),
    "m2m_100": (SEQ2SEQ_SIZES, SEQ2SEQ_INPUT),
    "whisper": (
        dict(num_mel_bins=8, max_source_positions=12, apply_spec_augment=True, **SEQ2SEQ_SIZES),
        dict(input_features=create_random(2, 8, 24), decoder_input_ids=TOKENS),
    ),
    "wav2vec2": (
        dict(
            conv_dim=(8, 8),
            conv_stride=(2, 2),
            conv_kernel=(3, 3),
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
            layerdrop=0.3,
            **ENCODER_SIZES,
        ),
        dict(input_values=create_random(2, 160)),
    ),
    "swin": (
        dict(
            image_size=16, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=2
        ),
        IMAGE_INPUT,
    ),
    "vit_mae": (dict(image_size=16, patch_size=4, **ENCODER_SIZES), IMAGE_INPUT),
}


def create_transformer(model_type, **overrides):
    import transformers

    config = transformers.AutoConfig.for_model(
        model_type, **TRANSFORMERS[model_type][0] | overrides
    )
    return transformers.AutoModel.from_config(config).eval()


def get_hidden_state(model, inputs):
    return model(**inputs).last_hidden_state


@pytest.mark.parametrize("model_type", TRANSFORMERS)
def test_predict_transformers_model_equals_training_loop(model_type):
    inputs = TRANSFORMERS[model_type][1]
    assert_equals_training_loop(create_transformer(model_type), inputs, get_hidden_state)


def test_predict_lora_adapter_equals_training_loop():
    import peft

    config = peft.LoraConfig(
        r=2, lora_dropout=0.3, target_modules=["q_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(create_transformer("llama", attention_dropout=0.0), config).eval()
    assert_equals_training_loop(model, TEXT_INPUT, get_hidden_state)


def test_predict_rejects_whisper_with_all_rates_zero():
    rates = dict(dropout=0.0, encoder_layerdrop=0.0, decoder_layerdrop=0.0)
    model = create_transformer("whisper", apply_spec_augment=False, **rates)
    with pytest.raises(ValueError, match="rate above 0"):
        fdt.predict(lambda inputs: get_hidden_state(model, inputs), TRANSFORMERS["whisper"][1])


TIMM_MODELS = {
    "test_vit": dict(img_size=32, patch_drop_rate=0.3, attn_drop_rate=0.1, drop_path_rate=0.3),
    "test_efficientnet": dict(drop_rate=0.2, drop_path_rate=0.3),
    "test_resnet": dict(drop_rate=0.2, drop_block_rate=0.3),
    "test_convnext": dict(drop_rate=0.2),
    "test_nfnet": dict(drop_rate=0.2, drop_path_rate=0.3),
    "test_byobnet": dict(drop_rate=0.2),
}


@pytest.mark.parametrize("name", TIMM_MODELS)
def test_predict_timm_model_equals_training_loop(name):
    import timm

    model = timm.create_model(name, num_classes=5, **TIMM_MODELS[name]).eval()
    assert_equals_training_loop(model, create_random(2, 3, 32, 32))


TORCHVISION_MODELS = {
    "mobilenet_v3_small": lambda models: models.mobilenet_v3_small(num_classes=5, width_mult=0.25),
    "squeezenet": lambda models: models.squeezenet1_1(num_classes=5),
    "swin": lambda models: models.swin_transformer.SwinTransformer(
        [4, 4], 8, [2, 1], [1, 2], [2, 2], attention_dropout=0.1, stochastic_depth_prob=0.3
    ),
    "convnext": lambda models: models.convnext.ConvNeXt(
        [models.convnext.CNBlockConfig(8, None, 3)], stochastic_depth_prob=0.5, layer_scale=1.0
    ),
}


@pytest.mark.parametrize("name", TORCHVISION_MODELS)
def test_predict_torchvision_model_equals_training_loop(name):
    import torchvision

    model = TORCHVISION_MODELS[name](torchvision.models).eval()
    assert_equals_training_loop(model, create_random(2, 3, 32, 32))


def test_predict_googlenet_omits_auxiliary_heads():
    import torchvision

    model = torchvision.models.googlenet(num_classes=5, dropout=1e-12, init_weights=False)
    x = create_random(1, 3, 32, 32)
    assert list(fdt.find_stochastic_modules(model, x)) == ["dropout"]
    expected = compute_evaluation_output(model, x)
    np.testing.assert_allclose(fdt.predict(model, x).mean, expected, atol=1e-6)


def test_sample_runs_detector_without_targets():
    from torchvision.models import detection

    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Dropout2d(0.5))
    backbone.out_channels = 4
    model = detection.FasterRCNN(
        backbone,
        num_classes=3,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((8,),), ((1.0,),)),
    )
    outputs = fdt.sample(model, [create_random(3, 64, 64)], samples=4, modules="backbone", rng=0)
    assert len({tuple(output[0]["scores"].tolist()) for output in outputs}) > 1
    assert (
        max(output[0]["boxes"].max() for output in outputs) > 32
    )  # Scaled back, as in evaluation.
