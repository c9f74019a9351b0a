import threading
import time

import pytest

from jaxfit.runtime import threads
from jaxfit.runtime.monitor import Monitor


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(threads, "has_tasks", lambda: True)


def test_tasks_run_side_by_side_and_their_own_tasks_take_turns():
    all_begun = threading.Barrier(3, timeout=30)

    def task(number):
        all_begun.wait()
        return number, threads.task_count()

    assert threads.side_by_side(task, range(3)) == [(0, 1), (1, 1), (2, 1)]


def test_one_task_beside_the_job_has_tasks_of_its_own():
    with threads.beside(threads.task_count) as counted:
        assert counted() == threads.GPU_TASKS


def test_a_task_stops_at_its_next_step_once_nobody_waits_for_it():
    begun, steps = threading.Event(), []

    def long_search():
        begun.set()
        for step in range(1000):
            Monitor().advance("searching", step, 1000)
            steps.append(time.sleep(0.01))

    def two_searches():
        threads.side_by_side(lambda _: long_search(), range(2))

    with pytest.raises(KeyboardInterrupt), threads.beside(two_searches):
        begun.wait()
        raise KeyboardInterrupt
    assert len(steps) < 1000
