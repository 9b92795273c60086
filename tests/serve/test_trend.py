import math

from leeway.serving.status import Row
from leeway.serving.trend import TREND_PERIODS, Trend


def test_trend_keeps_the_last_periods_and_their_missing_values():
    trend = Trend(["level"], ["valve"])
    for time in range(TREND_PERIODS + 4):
        trend.add_row(Row(time, [1.0], [2.0], 0.5, "active", "ok"))
    trend.add_row(Row(1000, [math.nan], None, None, "tripped", "tripped"))
    first, *_, last = trend.list_points(10_000)
    assert [*vars(first).values()] == [5, {"level": 1}, {"valve": 2}, 0.5, "active"]
    assert [*vars(last).values()] == [1000, {"level": None}, {}, None, "tripped"]
