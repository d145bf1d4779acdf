import subprocess
import sys
import textwrap

import onnx.parser
import pytest

import shoal
from sdfg_frontend import import_onnx
from tests.models import parse


def with_functions(count, body):
    """A model that calls F0, where each function's ``body`` calls the next."""
    head = '<domain: "own", opset_import: ["" : 21, "own" : 1]>'
    functions = [f"{head} F{n} (x) => (y) {{ {body.format(f'own.F{n + 1}')} }}" for n in range(count)]
    start = '<ir_version: 10, opset_import: ["" : 21, "own" : 1]> m (float[2] x) => (float[2] y) { y = own.F0(x) }'
    return onnx.parser.parse_model(" ".join([start, *functions, f"{head} F{count} (x) => (y) {{ y = Neg(x) }}"]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (with_functions(40, "h = {0}(x) y = {0}(h)"), "nodes, and Shoal takes 200,000"),
        (with_functions(2000, "y = {0}(x)"), "nest more than 48 deep"),
        (parse("(float[1048576, 1048576] x) => (float y) { y = Neg(x) }"), "elements that Shoal takes"),
        (parse("() => (float y) { y = ConstantOfShape(s) }", s=[2**31, 2**31]), "elements that Shoal takes"),
        (parse("(float[1] x) => (float y) { y = Reshape(x, s) }", s=[1] * 1000), "1000 dimensions"),
    ],
    ids=["doubling", "deep", "input", "constant", "rank"],
)
def test_a_model_past_a_limit_is_refused(model, message):
    with pytest.raises(shoal.Error, match=message):
        import_onnx(model)


def test_a_large_constant_is_not_made_while_compiling():
    script = """
        import resource, shoal
        from tests.models import parse
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        graph = "(float[1, 131072] x) => (float y) { w = ConstantOfShape(s) y = MatMul(x, w) }"
        program = shoal.compile(parse(graph, s=[131072, 131072]), devices="cpu")
        try:
            program.run({"x": [[0.0] * 131072]})
        except shoal.Error as error:
            print(error)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=300)
    assert done.stdout.startswith("Out of memory"), done.stderr


@pytest.mark.slow
def test_damaged_models_give_a_clear_error_or_run():
    command = [sys.executable, "-m", "tests.sdfg_frontend.reading.mutations", "0", "600"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    imported, ran = map(int, done.stdout.split())
    assert 100 < imported < 400 and ran > 10
