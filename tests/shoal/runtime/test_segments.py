"""A rank sees its own part of the launcher's memory, whatever the size of its pages."""

import numpy as np
import pytest

from shoal._runtime.ranks.segments import HUGE_PAGE, HostSegment, map_file


@pytest.mark.parametrize("start", [0, 192, HUGE_PAGE - 4096, HUGE_PAGE])
@pytest.mark.parametrize("size", [100, 2 * HUGE_PAGE, 3 * HUGE_PAGE + 5])
def test_a_part_keeps_its_values_and_shares_its_changes(start, size):
    segment = HostSegment(start + size + 64)
    expected = np.zeros(start + size + 64, np.uint8)
    expected[: start + 50] = segment.bytes[: start + 50] = np.random.default_rng(0).integers(0, 256, start + 50)
    part = map_file(segment.file, start, size)
    np.testing.assert_array_equal(part, expected[start : start + size])
    part += 1
    expected[start : start + size] += 1
    np.testing.assert_array_equal(segment.bytes, expected)
