import threading
import time
import weakref

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from jaxfit import cores
from jaxfit.keeping import kept, kept_table, made_once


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


def test_work_that_no_thread_has_begun_is_done_by_whoever_waits_for_it():
    free = threading.Event()
    busy = [cores.begin(free.wait) for _ in range(cores.MOST_THREADS)]
    try:
        assert cores.begin(threading.current_thread)() is threading.current_thread()
        assert cores.each(abs, [-1, -2]) == [1, 2]
    finally:
        free.set()
    assert all(result() for result in busy)


def test_blas_gets_its_threads_back_even_if_work_on_another_core_outlasts_the_block():
    def threads():
        return {one["num_threads"] for one in cores._blas().info() if one["user_api"] == "blas"}

    def outlasting():
        with cores.one_blas_thread():
            begun.set()
            ended.wait()

    begun, ended = threading.Event(), threading.Event()
    with threadpool_limits(2, "blas"):
        with cores.one_blas_thread():
            finished = cores.begin(outlasting)
            begun.wait()
            assert threads() == {1}
        ended.set()
        finished()
        assert threads() == {2}


def test_what_threads_ask_for_together_is_made_once_and_goes_with_its_owner():
    owner, made = np.zeros(1), []

    def make():
        time.sleep(0.02)
        made.append(weakref.ref(result := np.ones(1)))
        return result

    assert len(set(cores.each(lambda _: id(kept(owner, "key", make)), range(8)))) == len(made) == 1
    owner = None
    assert made[0]() is None


def test_a_table_that_threads_ask_for_together_is_made_once_for_each_argument():
    made = []

    @kept_table
    def table(size, *, step=1):
        made.append((size, step))
        time.sleep(0.02)
        return list(range(0, size, step))

    assert cores.each(table, [3, 3, 2, 3]) == [[0, 1, 2], [0, 1, 2], [0, 1], [0, 1, 2]]
    assert table(3, step=2) == [0, 2]
    assert sorted(made) == [(2, 1), (3, 1), (3, 2)]


def test_a_failure_is_not_kept():
    made = {}
    with pytest.raises(ZeroDivisionError):
        made_once(made, "key", lambda: 1 / 0)
    assert made_once(made, "key", lambda: 2) == 2
