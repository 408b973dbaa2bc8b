from dataclasses import replace

from cellsched.agents.estimator import Estimator
from cellsched.cellstate.attempts import Attempt
from cellsched.cellstate.wire import Use

ATTEMPT = Attempt(1, 1, 0, cpu_millis=1000, memory_bytes=1000)


def news_by_second(memory_at, seconds, **following):
    estimator, news = Estimator(period_seconds=10), {}
    estimator.follow(ATTEMPT, 0, **following)
    for now in range(seconds):
        if needs := estimator.read([(1, now * 0.2, memory_at(now))], now):
            news[now] = needs[1]
    return estimator, news


def test_a_need_falls_only_after_the_grace_rises_at_once_and_stays_within_the_request():
    estimator, news = news_by_second(lambda now: 990 if now == 14 else 300, 40)
    assert news == {10: Use(250, 350), 14: Use(250, 1000), 30: Use(250, 350)}
    assert estimator.peaks() == {1: Use(200, 990)}
    assert estimator.follow(replace(ATTEMPT, ended_at=40), 40).cpu_peak_millis == 200
    assert not estimator.uses()


def test_a_new_agent_takes_back_what_the_last_one_lent():
    assert news_by_second(lambda now: 300, 5, inherited=True)[1] == {0: Use(1000, 1000)}
