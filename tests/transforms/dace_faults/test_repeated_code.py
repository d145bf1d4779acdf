import itertools

import pytest

import shoal
from libnodes.build import toolchain
from tests.models import assert_close, onnx_runtime, parse, randoms
from tests.shoal.compiler.test_compile import cuda_folder_of, folder_of
from transforms.dace_faults.repeated_code import with_shared_kernels


def layers(count):
    """DaCe sorts a kernel's parameters by name, which orders those of these layers in two ways."""
    names = [f"{'az'[n % 2]}{n}" for n in range(count + 1)]
    nodes = (
        f"p{n} = MatMul({x}, w) d{n} = Sub(p{n}, {x}) {y} = Sin(d{n})"
        for n, (x, y) in enumerate(itertools.pairwise(names))
    )
    graph = f"(float[n, 8] a0) => (float[n, 8] {names[-1]}) {{ {' '.join(nodes)} }}"
    return parse(graph, **randoms(0, w=(8, 8)))


def test_layers_that_share_their_code_keep_their_own_arrays(device):
    model, given = layers(3), randoms(1, a0=(5, 8))
    with shoal.compile(model, devices=device) as program:
        assert_close(program.run(given)["z3"], onnx_runtime(model, given)["z3"], 1e-4)
    (source,) = folder_of(model).glob("*/src/cpu/*.cpp")
    assert [source.read_text().count(text) for text in ("op::sin(", "::gemm(")] == [1, 1]


@pytest.mark.slow
@pytest.mark.skipif(not (toolchain.find_nvcc() and toolchain.CUBLASLT.find()), reason="needs nvcc and cuBLASLt")
def test_layers_share_one_kernel():
    (source,) = (cuda_folder_of(layers(5)) / "src" / "cuda").iterdir()
    # The first and the last touch arguments, which may not be aligned.
    assert [source.read_text().count(text) for text in ("__global__", "launch_early(")] == [3, 5]


def test_a_launch_of_a_twin_has_the_order_of_the_kernel_that_stays():
    def kernel(name, parameters, body):
        arguments = ", ".join(f"&{parameter.split()[-1]}" for parameter in parameters.split(", "))
        launch = f"void *{name}_args[] = {{{arguments}}};\nlaunch((void*){name}, {name}_args);\n"
        return f"__global__ void  {name}({parameters}) {{ {body} }}\nDACE_EXPORTED {launch}"

    shared = with_shared_kernels(
        kernel("first", "int a, int b, float * c", "c[0] = b - a;")
        + kernel("twin", "float * x, int y, int z", "x[0] = y - z;")
        + kernel("other", "double * x, int y, int z", "x[0] = y - z;")
    )
    assert shared.count("__global__") == 2
    assert "twin_args[]={&z,&y,&x};launch((void*)first,twin_args)" in "".join(shared.split())
