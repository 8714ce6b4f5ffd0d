"""A scout that a quick job has overtaken gets ahead again, and leaves out nothing for a slow one."""

import pytest

from foreread._scout import order
from foreread._scout.waves import Sample

SPREAD = 100
QUICK, SLOW = order.STANDSTILL_SECONDS / 10, order.STANDSTILL_SECONDS * 10


class Job:
    """It stands for the order and the clock."""

    def __init__(self):
        self.samples, self.now = 0, 1000.0
        self.head_start = order.HeadStart(self)

    def done(self):
        return self.samples

    def monotonic(self):
        return self.now

    def steps(self, count, seconds):
        for _ in range(count):
            self.samples += 10
            self.now += seconds
            self.head_start.give_up_if_needless()

    def overtake(self):
        assert not self.head_start.admits(Sample(self.samples - 1, None, stopped=object()), SPREAD)

    def admitted(self, numbers):
        return [number for number in numbers if self.head_start.admits(Sample(number, None), SPREAD)]


@pytest.fixture
def job(monkeypatch):
    job = Job()
    monkeypatch.setattr(order, "time", job)
    return job


def test_what_a_quick_job_has_in_hand_is_passed_over(job):
    job.steps(3, QUICK)
    assert job.admitted([29, 30, 129, 130]) == [30, 129, 130]
    job.overtake()
    assert job.admitted([29, 30, 129, 130]) == [130]


def test_nothing_is_passed_over_for_a_slow_job(job):
    job.steps(3, SLOW)
    job.overtake()
    assert job.admitted([29, 30, 129, 130]) == [30, 129, 130]


def test_what_was_passed_over_comes_back_if_the_job_stands_still(job):
    job.steps(3, QUICK)
    job.overtake()
    assert job.admitted([30, 40, 129]) == []
    job.steps(1, QUICK)
    job.now += SLOW
    assert [sample.number for sample in job.head_start.give_up_if_needless()] == [40, 129]
    assert job.admitted([40, 129]) == [40, 129]


def test_what_was_passed_over_comes_back_once_the_scout_is_well_ahead(job):
    job.steps(3, QUICK)
    job.overtake()
    assert job.admitted([40, 229]) == [229]
    assert job.head_start.give_up_if_needless() == []
    assert job.admitted([230]) == [230]
    assert [sample.number for sample in job.head_start.give_up_if_needless()] == [40]
