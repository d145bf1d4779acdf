import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal._runtime.sharded import boxes

RANGES = st.builds(range, st.integers(-2, 7), st.integers(-2, 9))


@settings(max_examples=300, deadline=None)
@given(st.lists(st.tuples(RANGES, RANGES), min_size=1, max_size=5), st.tuples(st.integers(0, 7), st.integers(0, 7)))
def test_each_element_has_one_home_in_a_rank_that_holds_it(held, shape):
    homes, left = boxes.homes(held, shape)
    counts = np.zeros(shape, int)
    for own, found in zip(held, homes, strict=True):
        assert all(boxes.meet(box, own) == box for box in found)
        assert not any(all(boxes.meet(box, own)) for box in left)
    for box in (*left, *(box for found in homes for box in found)):
        for slab in boxes.slabs(box, 3):
            assert counts[boxes.slices(slab)].size <= 3
            counts[boxes.slices(slab)] += 1
    assert (counts == 1).all()


def test_neighbours_meet_in_the_middle_and_equals_share():
    homes, _ = boxes.homes([(range(0, 6),), (range(4, 10),)], [10])
    assert homes == [[(range(0, 5),)], [(range(5, 10),)]] == boxes.homes([(range(10),)] * 2, [10])[0]
