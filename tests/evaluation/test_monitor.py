import math

from trainrelay.evaluation.monitor import Ranking


def test_ranking_ignores_nan_and_gives_ties_to_the_earlier_step():
    ranking = Ranking("min", 2)
    for step, value in enumerate([math.nan, 2, 1, 1, -math.inf, 3], 1):
        ranking.add(value, step)
    assert (ranking.top, ranking.best, ranking.stale) == ([(1, 3), (1, 4)], 3, 3)
