"""Many small models in one program, since a build costs far more than a few nodes do."""

import onnx
from onnx import helper

import shoal


def merged(models):
    """One model that calls each of ``models`` as a function, so that each keeps its opsets.

    The inputs, outputs and open dimensions of model n have the prefix ``n/``.
    """
    calls, functions, inputs, outputs = [], [], [], []
    for number, model in enumerate(models):
        graph = model.graph
        constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
        fed = [value for value in graph.input if value.name not in {tensor.name for tensor in graph.initializer}]
        names = [value.name for value in fed], [value.name for value in graph.output]
        functions += [
            helper.make_function("batch", f"F{number}", *names, [*constants, *graph.node], model.opset_import)
        ]
        functions += model.functions
        renamed = ([f"{number}/{name}" for name in side] for side in names)
        calls.append(helper.make_node(f"F{number}", *renamed, name=f"{number} {graph.name}", domain="batch"))
        outputs += map(helper.make_empty_tensor_value_info, calls[-1].output)
        for value in fed:
            inputs.append(helper.make_value_info(f"{number}/{value.name}", value.type))
            for dim in inputs[-1].type.tensor_type.shape.dim:
                if dim.dim_param:
                    dim.dim_param = f"{number}/{dim.dim_param}"
    opsets = [helper.make_opsetid("", onnx.defs.onnx_opset_version()), helper.make_opsetid("batch", 1)]
    return helper.make_model(
        helper.make_graph(calls, "batch", inputs, outputs), opset_imports=opsets, functions=functions
    )


class Batch:
    """``models`` compiled together."""

    def __init__(self, models, device="cpu", **options):
        self.models = list(models)
        self.program = shoal.compile(merged(self.models), devices=device, **options)

    def run(self, feeds):
        """Takes a dict of inputs for each model, and gives a dict of outputs for each."""
        results = self.program.run(
            {f"{n}/{name}": value for n, feed in enumerate(feeds) for name, value in feed.items()}
        )
        return [{v.name: results[f"{n}/{v.name}"] for v in model.graph.output} for n, model in enumerate(self.models)]
