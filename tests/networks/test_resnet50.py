import numpy as np
import pytest

import shoal
from libnodes import Compute, Conv
from tests.models import assert_close, onnx_runtime


@pytest.mark.models
@pytest.mark.filterwarnings("ignore")  # the exporter's
def test_pretrained_resnet50_matches_onnx_runtime_at_two_batch_sizes(device, tmp_path):
    import torch
    import transformers

    module = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    path = tmp_path / "resnet50.onnx"
    names = {"input_names": ["images"], "output_names": ["logits"], "dynamic_axes": {"images": {0: "batch"}}}
    torch.onnx.export(module, (torch.zeros(2, 3, 224, 224),), path, dynamo=False, **names)

    with shoal.compile(path, devices=device) as program:
        for batch in (1, 5):
            inputs = {"images": np.random.default_rng(batch).standard_normal((batch, 3, 224, 224), np.float32)}
            assert_close(program.run(inputs)["logits"], onnx_runtime(path, inputs)["logits"], 1e-4)
        kinds = [type(node) for node, _ in program.sdfg.all_nodes_recursive()]
    assert kinds.count(Conv) == 53
    assert kinds.count(Compute) <= 2  # the input's change of layout, and the global average
