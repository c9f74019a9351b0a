import pytest

from jaxfit import cores


def test_results_keep_their_order_even_where_the_work_itself_asks_for_all_cores():
    rows = cores.each(lambda count: cores.each(str, range(count)), range(40))
    assert rows == [list(map(str, range(count))) for count in range(40)]


def test_an_error_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        cores.each(lambda number: 1 / number, range(-5, 5))


def test_slabs_cover_the_axis_once():
    assert cores.for_slabs(lambda slab: (slab.start, slab.stop), 9, cores.SLAB_VOXELS // 2) == [
        (0, 2), (2, 4), (4, 6), (6, 8), (8, 9)
    ]  # fmt: skip
