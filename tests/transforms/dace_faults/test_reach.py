"""A call that would reach outside an array is refused, and no other."""

import dace
import numpy as np
import pytest

import shoal
from tests.transforms.dace_faults.samples import M, N
from transforms.dace_faults import repairs
from transforms.dace_faults.reach import Reach


def test_a_call_that_would_leave_an_array_is_refused():
    K = dace.symbol("K")

    @dace.program
    def reaching(a: dace.float64[N], b: dace.float64[M], c: dace.float64[N]):
        a[:3] = 1
        if M > 3:
            b[:4] = 2
        for k in range(K):
            c[k] = a[k - 1]

    with shoal.compile(reaching, devices="cpu") as program:
        a, b = np.zeros(4), np.zeros(2)
        program(a, b, np.zeros(4), K=0)
        assert a.tolist() == [1, 1, 1, 0]
        with pytest.raises(shoal.Error, match="takes 2 of a dimension of a that has 2 elements"):
            program(np.zeros(2), b, np.zeros(2), K=0)
        with pytest.raises(shoal.Error, match=r"takes -1 of a dimension of a .* \(i - 1\) % N"):
            program(a, b, np.zeros(4), K=2)


@pytest.mark.parametrize("dtype", [dace.int64, dace.float64])
@pytest.mark.parametrize("simplify", [True, False])
def test_an_element_that_dace_makes_a_symbol_is_checked_too(dtype, simplify):
    @dace.program
    def before_the_start(a: dtype[N], b: dtype[N], at: dace.int64[N]):
        for i in dace.map[0:N]:
            b[at[i]] = max(a[i - 1], a[0])

    @dace.program
    def past_the_end(a: dtype[N], b: dtype[N]):
        for i in range(N):
            if a[i + 1] > 0:
                b[i] = 1

    @dace.program
    def in_a_while(a: dtype[N], b: dtype[N]):
        i = 0
        while i < N:
            b[i] = a[i - 1]
            i += 1

    @dace.program
    def before_a_break(a: dtype[N], b: dtype[N]):
        for i in range(N):
            b[i] = a[N - i]
            if b[i] > 0:
                break

    counted = [(in_a_while, -1)] * simplify  # Otherwise its counter is data.
    for program, index in ((before_the_start, -1), (past_the_end, 7), (before_a_break, 7), *counted):
        repairs.repair(sdfg := program.to_sdfg(simplify=simplify))
        with pytest.raises(shoal.Error, match=f"takes {index} of a dimension of .* that has 7 elements"):
            Reach(sdfg).check({"N": 7})


def test_accesses_that_a_condition_keeps_in_bounds_and_sequences_of_python_are_not_refused():
    order, K = [0, 1], dace.symbol("K")

    @dace.program
    def guarded(a: dace.float64[N, M], follows: dace.int64[N], b: dace.float64[N]):
        for i in dace.map[0:N]:
            with dace.tasklet:
                left << a[i - K, 0]  # noqa: F821
                out = left if i > 0 else 0  # noqa: F821
                out >> b[i]
        for k in range(N):
            if follows[k] > 0:
                a[k, :] += a[k - 1, :]
        for k in dace.unroll(order[::-1]):
            b[k] += k
        for k in range(N):
            if k > 0 and a[k - 1, 1] > 1:
                b[k] += 10
            if k == N - 1 or follows[k + 1] < 1:
                b[k] += 100

    a, b = np.ones((3, 2)), np.zeros(3)
    with shoal.compile(guarded, devices="cpu") as program:
        program(a, np.array([0, 1, 1]), b, K=1)
    assert (a[:, 1].tolist(), b.tolist()) == ([1, 2, 3], [0, 2, 111])


def test_a_negative_index_after_a_jump_counts_from_the_end(device):
    def jumping(a: dace.float64[N], skips: dace.int64[N], b: dace.float64[N]):
        for k in range(a.shape[0]):
            if skips[k] == 1:
                continue
            b[k] += a[k - 1]
        for k in range(a.shape[0] - 1, -1, -1):
            if skips[k] == 2:
                break
            b[k] += 100 * a[k - 2]

    a, skips, found, expected = np.arange(1.0, 6), np.array([0, 1, 0, 0, 0]), np.zeros(5), np.zeros(5)
    with shoal.compile(dace.program(jumping), devices=device) as program:
        program(a, skips, found)
    jumping(a, skips, expected)
    np.testing.assert_array_equal(found, expected)
