"""Views that DaCe copies, and a copy that it does not make, are refused only where that would show."""

import ast
import importlib.util

import dace
import numpy as np
import pytest

import shoal
from tests.ranks import one_after_another
from transforms.dace_faults import repairs

UNLIKE = ["a.T", "np.transpose(a)", "a.transpose()", "a[1:].T", "np.flip(a)", "np.rot90(a)", "a.flatten()"]
SHOWING = [
    *(f"t = {view}\nt += 1" for view in UNLIKE),
    *(f"t = {view}\na[1] = 1\nb[0, 0] = np.sum(t)" for view in UNLIKE),
    "t = z.real\nt[0] = 1",
    "z.imag[0] = 1",
    "a.T[0] = 1",
    "t = a.T\nu = t[0]\nu += 1",
    "t = a.T\nnp.add(t, 1, out=t)",
    "row = a[1]\nt = a.T\nrow += 1\nb[:] = t",
    "t = np.split(a, 2)[0]\nt += 1",
    "t, u = np.split(a, 2)\nu[0] = 1",
    "t = a.T\nfor i in range(2):\n    b[i] = t[0]\n    a[1, 0] += 1",
    "c = a + 1\nt = c.T\nt[0] = 1\nb[:] = c",
]
HARMLESS = [
    "t = a.T\nb[:] = t\na += 1",
    "t = a.T\na[:] = a + t",
    "for i in range(2):\n    t = a.T\n    b[i] = t[0]\n    a[1, 0] += 1",
    "t = np.copy(a).T\nt += 1\nb[:] = t",
    "c = a + 1\nt = c.T\nt[0] = 1\nb[:] = t",
    "t = a.T\nt = t + 1\nt[0] = 1\na[0] = 2\nb[:] = t",
    "x = z[1].real\nz[1] = 0\nb[0, 0] = x",
    "x = a.T[0, 1]\na[1, 0] = 0\nb[0, 0] = x",
    "t = a.T\nx = t[0, 1]\nx += 1\nb[0, 0] = x",
    "a[:] = a + a.T\nb[:] = a.T",
    "t = a.reshape((2, 8))\nt += 1",
]


def function(body, folder, name="program"):
    tree = ast.parse(f"def {name}(a: dace.float64[4, 4], b: dace.float64[4, 4], z: dace.complex128[3]): ...")
    tree.body[0].body = ast.parse(body).body
    (path := folder / f"{name}.py").write_text(f"import dace\nimport numpy as np\n{ast.unparse(tree)}\n")
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return getattr(module, name)


def arguments():
    return {"a": np.arange(16.0).reshape(4, 4), "b": np.zeros((4, 4)), "z": np.array([1 + 2j, 3 - 1j, 5j])}


@pytest.mark.parametrize("body", SHOWING)
def test_a_change_that_would_show_is_refused(body, tmp_path):
    with pytest.raises(shoal.Error, match=r"line \d: `.*` shares memory with `[acz]`.*np.copy"):
        repairs.parse(dace.program(function(body, tmp_path)))


def test_the_others_equal_numpy(tmp_path):
    functions = {f"f{n}": function(body, tmp_path, f"f{n}") for n, body in enumerate(HARMLESS)}
    graphs = [repairs.parse(dace.program(f)) for f in functions.values()]
    for name, graph in zip(functions, graphs, strict=True):
        graph.name = name
    found = {f"{name}_{array}": value for name in functions for array, value in arguments().items()}
    with shoal.compile(one_after_another("harmless", graphs), devices="cpu") as program:
        program(**found)
    for name, f in functions.items():
        f(**(expected := arguments()))
        assert all(np.array_equal(found[f"{name}_{array}"], value) for array, value in expected.items()), name
