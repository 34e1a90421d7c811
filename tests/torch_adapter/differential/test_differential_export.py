"""Exported and traced graphs hold PyTorch's own operators, so they run without fastdrop."""

import pytest
import torch
from modules_under_test import P, assert_matches_formula, create_module
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch_helpers import get_module_namespace, ignore_torch_warnings, save_and_load

pytestmark = ignore_torch_warnings


def export_and_load(module, x, **options):
    program = torch.export.export(module, (x,), **options)
    return save_and_load(program, torch.export.save, torch.export.load)


TRACERS = {
    "export": lambda module, x: export_and_load(module, x).module(),
    "strict_export": lambda module, x: export_and_load(module, x, strict=True).module(),
    "decomposed_export": lambda module, x: export_and_load(module, x).run_decompositions().module(),
    "make_fx": lambda module, x: make_fx(module)(x),
    "symbolic_trace": lambda module, x: torch.fx.symbolic_trace(module),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_graph_has_only_builtin_operators(module_under_test, tracer):
    module = module_under_test
    if tracer == "symbolic_trace" and module.is_attention:
        # fx cannot trace `buffer.to(proxy.dtype)`.
        module.build_values = lambda x, identity=module.identity: torch.cat([x, identity], -1)
    traced = TRACERS[tracer](module, module.make_input())
    assert "fastdrop" not in traced.code

    outputs = [assert_matches_formula(module, traced) for _ in range(2)]
    assert not torch.equal(*map(module.extract_mask, outputs))

    x = module.make_input()
    output, tangent = torch.func.jvp(traced, (x,), (x,))
    assert_close(tangent, torch.func.jvp(module.build_reference_function(output), (x,), (x,))[1])


@pytest.mark.parametrize("training", [False, True])
def test_exported_graph_has_aten_dropout_node(implementation, device, training):
    layer = get_module_namespace(implementation).Dropout(P).train(training)
    graph = torch.export.export(layer, (torch.ones(9, device=device),)).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.dropout.default)
    assert node.args[1:] == (P, training)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["layer", "inplace", "channel", "alpha"])
def test_fx_traced_layer_follows_train_and_eval(implementation, device, name, training):
    module = create_module(name, implementation, device)
    traced = torch.fx.symbolic_trace(module.train(training))
    x = module.make_input()
    assert torch.equal(traced.eval()(x), x)
    assert_matches_formula(module, traced.train())


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_graph_has_dropout_node(implementation, device, dynamo, tmp_path):
    import onnx

    model = nn.Sequential(nn.Linear(4, 4), get_module_namespace(implementation).Dropout())
    inputs, path = (torch.ones(2, 4, device=device),), tmp_path / "model.onnx"
    options = {} if dynamo else dict(training=torch.onnx.TrainingMode.TRAINING)
    torch.onnx.export(model.to(device), inputs, path, dynamo=dynamo, optimize=False, **options)
    assert "Dropout" in {node.op_type for node in onnx.load(path).graph.node}
