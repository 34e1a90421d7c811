"""The modules that the differential tests run in each scenario.

The output of each module reveals its mask. So a test can evaluate the module's formula with that
mask in plain PyTorch operations, and compare outputs and derivatives, whichever generator was used.

To add a module, subclass `ModuleUnderTest` and add it to `MODULE_FACTORIES`.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch_helpers import get_module_namespace

import fastdrop.torch as fdt

P = 0.25


class ModuleUnderTest(nn.Module):
    """Inverted dropout of positive inputs. Subclasses define `forward`."""

    input_shape = (3, 40, 5, 4)
    input_device = "cpu"
    is_attention = False

    def __init__(self, implementation):
        super().__init__()
        self.uses_fastdrop_api = implementation == "function"

    def make_input(self):
        return torch.rand(self.input_shape, dtype=torch.float64, device=self.input_device) + 0.5

    def extract_mask(self, output):
        """Return the keep mask that produced `output`."""
        return output != 0

    def apply_formula(self, x, keep_mask):
        """Return what the module must compute for `x` and `keep_mask`."""
        return x * keep_mask / (1 - P)

    def build_reference_function(self, output):
        """Return the formula as a function of `x`, with the mask that produced `output`."""
        keep_mask = self.extract_mask(output.detach())
        assert 0.55 < keep_mask.double().mean() < 0.92
        return lambda x: self.apply_formula(x, keep_mask)


class FunctionalDropout(ModuleUnderTest):
    def forward(self, x):
        return (fdt if self.uses_fastdrop_api else F).dropout(x, P, self.training)


class DropoutLayer(ModuleUnderTest):
    def __init__(self, implementation, *, inplace=False):
        super().__init__(implementation)
        self.layer = get_module_namespace(implementation).Dropout(P, inplace)

    def forward(self, x):
        return self.layer(x * 1)  # The copy lets an in-place layer accept a leaf tensor.


class ChannelDropout(DropoutLayer):
    def __init__(self, implementation):
        super().__init__(implementation)
        self.layer = (
            fdt.Dropout(P, shared_axes=(2, -1)) if self.uses_fastdrop_api else nn.Dropout2d(P)
        )

    def extract_mask(self, output):
        return output[..., :1, :1] != 0


class AlphaDropout(DropoutLayer):
    SELU_SATURATION = -1.7580993408473766
    SCALE = ((1 - P) * (1 + P * SELU_SATURATION**2)) ** -0.5

    def __init__(self, implementation):
        super().__init__(implementation)
        self.layer = fdt.Dropout(P, mode="alpha") if self.uses_fastdrop_api else nn.AlphaDropout(P)

    def extract_mask(self, output):
        return output > 0

    def apply_formula(self, x, keep_mask):
        saturated = torch.where(keep_mask, x, self.SELU_SATURATION)
        return self.SCALE * (saturated - self.SELU_SATURATION * P)


class FusedDropout(ModuleUnderTest):
    """Bias, ReLU and residual. All operands depend on `x`, so one gradient checks all three."""

    def __init__(self, implementation):
        super().__init__(implementation)
        signs = torch.ones(self.input_shape[1:], dtype=torch.int8)
        signs[::10] = -1
        self.register_buffer("signs", signs)

    def build_operands(self, x):
        """The output is negative exactly where dropout or ReLU clears an element."""
        return x * self.signs, x.mean((0, 1, 2)) / 10, -x / 10

    def forward(self, x):
        values, bias, residual = self.build_operands(x)
        if self.uses_fastdrop_api:
            return fdt.dropout(values, P, self.training, bias=bias, relu=True, residual=residual)
        return residual + F.dropout((values + bias).relu(), P, self.training)

    def extract_mask(self, output):
        return output > 0

    def apply_formula(self, x, keep_mask):
        values, bias, residual = self.build_operands(x)
        return residual + super().apply_formula((values + bias).relu(), keep_mask)


class SelfAttention(ModuleUnderTest):
    """Its values end in an identity matrix, which copies the dropped weights to the output."""

    HEAD_DIM = 4
    is_attention = True

    def __init__(self, implementation, *, length):
        super().__init__(implementation)
        self.input_shape = (1, 2, length, self.HEAD_DIM)
        self.register_buffer("identity", torch.eye(length).double().expand(1, 2, -1, -1).clone())

    def build_values(self, x):
        return torch.cat([x, self.identity.to(x.dtype)], -1)

    def forward(self, x):
        attention = (fdt if self.uses_fastdrop_api else F).scaled_dot_product_attention
        return attention(x, x, self.build_values(x), dropout_p=P if self.training else 0.0)

    def extract_mask(self, output):
        return output[..., self.HEAD_DIM :] != 0

    def apply_formula(self, x, keep_mask):
        weights = (x @ x.mT / self.HEAD_DIM**0.5).softmax(-1)
        return super().apply_formula(weights, keep_mask) @ self.build_values(x)


# Each factory takes the name of an implementation.
MODULE_FACTORIES = {
    "functional": FunctionalDropout,
    "layer": DropoutLayer,
    "inplace": partial(DropoutLayer, inplace=True),
    "channel": ChannelDropout,
    "alpha": AlphaDropout,
    "fused": FusedDropout,
    "unblocked_attention": partial(SelfAttention, length=12),
    "blockwise_attention": partial(SelfAttention, length=260),
}


def create_module(name, implementation, device="cpu"):
    module = MODULE_FACTORIES[name](implementation).to(device)
    module.input_device = device
    return module


def compute_input_grad(output, x, grad_output):
    return torch.autograd.grad(output, x, grad_output)[0]


def assert_matches_formula(module, forward=None, backward=compute_input_grad):
    """Compare an output and its gradient with the formula of `module`, and return the output.

    `forward(x)` runs the scenario, and defaults to `module`. `backward(output, x, grad_output)`
    returns the gradient of `x`.
    """
    x = module.make_input().requires_grad_()
    output = (module if forward is None else forward)(x)
    expected = module.build_reference_function(output)(x)
    grad_output = torch.randn_like(output)
    assert_close(output, expected)
    assert_close(backward(output, x, grad_output), compute_input_grad(expected, x, grad_output))
    return output


def assert_transform_matches_formula(module, transform, wrap=lambda function: function):
    """Compare a `torch.func` transform of `module` with the same transform of its formula.

    `transform` takes a function from two coefficients to `(loss, output)`, and returns one from
    the coefficients to `(result, output)`. `wrap` applies to the side under test only.
    """
    x = module.make_input()
    coefficients = x.new_tensor([0.9, 0.1])

    def compute_loss(forward, coefficients):
        output = forward(x * coefficients[0] + coefficients[1])
        return output.sin().sum(), output

    actual, output = wrap(transform(partial(compute_loss, module)))(coefficients)
    reference_loss = partial(compute_loss, module.build_reference_function(output))
    assert_close(actual, transform(reference_loss)(coefficients)[0])
