"""Pretrained models, and the forms that ONNX Runtime's optimizer and quantizers give them."""

import warnings

import numpy as np
import onnx

#: Each model's name at Hugging Face, and the forms in which it is timed.
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", ("dynamic", "qdq", "qoperator", "4-bit")),
    "resnet50": ("microsoft/resnet-50", ("dynamic", "qdq", "qoperator")),
    "distilbert": ("distilbert/distilbert-base-uncased", ("dynamic", "4-bit")),
    "vit": ("google/vit-base-patch16-224", ("dynamic", "qdq")),
}


def example(name, seed):
    rng = np.random.default_rng(seed)
    if name in ("minilm", "distilbert"):
        return rng.integers(1000, 20000, (1, 128))
    return rng.standard_normal((1, 3, 14, 14), np.float32).repeat(16, 2).repeat(16, 3)


def export(name, path):
    import torch
    import transformers

    class Features(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(MODELS[name][0])

        def forward(self, x):
            return self.model(x).last_hidden_state

    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Features().eval(), (torch.from_numpy(example(name, 0)),), path, dynamo=False, **names)


def convert(name, form, source, path):
    import onnxruntime
    from onnxruntime import quantization as q
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    class Examples(q.CalibrationDataReader):
        feeds = iter([{"x": example(name, seed)} for seed in range(1, 5)])

        def get_next(self):
            return next(self.feeds, None)

    if form == "optimized":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    elif form == "4-bit" and name.startswith("resnet"):  # it has no matmul, and its early layers bear no 4 bits
        last = [node.name for node in onnx.load(source).graph.node if node.op_type == "Conv"][-6:]
        q.quantize_static(
            source, path, Examples(), per_channel=True, weight_type=q.QuantType.QInt4, nodes_to_quantize=last
        )
    elif form == "dynamic" and name.startswith("resnet"):
        q.quantize_dynamic(source, path, weight_type=q.QuantType.QUInt8)
    elif form == "dynamic":
        q.quantize_dynamic(source, path, per_channel=True, op_types_to_quantize=["MatMul"])
    elif form == "4-bit":
        (quantizer := MatMulNBitsQuantizer(onnx.load(source), block_size=32)).process()
        onnx.save(quantizer.model.model, path)
    else:
        # A transformer's norms and masks do not survive static quantization.
        kinds = None if name.startswith("resnet") else ["MatMul"]
        layout = q.QuantFormat.QDQ if form == "qdq" else q.QuantFormat.QOperator
        options = {"per_channel": True, "activation_type": q.QuantType.QUInt8, "op_types_to_quantize": kinds}
        q.quantize_static(source, path, Examples(), layout, **options)
