"""Large arrays reach local ranks through several threads."""

import numpy as np
import pytest

from shoal._runtime.ranks.copier import Copier


@pytest.mark.parametrize("has_threads", [True, False])
def test_arrays_of_any_size_and_strides_arrive_whole(has_threads):
    values = np.random.default_rng(0).random((2, 701, 503))
    sources = [values, values[0].T, values.ravel()[::-2], values[1, :3], values[:, :0]]
    targets, copier = [np.zeros((*x.shape, 2))[..., 1] for x in sources], Copier(3)
    if not has_threads:
        copier.close()
    copier.copy(zip(targets, sources, strict=True))
    copier.close()
    for target, source in zip(targets, sources, strict=True):
        np.testing.assert_array_equal(target, source)
