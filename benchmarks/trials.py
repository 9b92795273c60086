"""Whole searches by paired trials, on a simulated PI loop whose disturbances drift.

Run `python -m benchmarks.trials`. The dial raises the loop's gain, by as much as saves 7% at dial
1. In the null case, each dial also has a surcharge that cancels its saving. The verdict promises a
gain in both cases.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.signal import lfilter

from leeway.cli.output import print_table
from leeway.tuning import ask_tell
from leeway.tuning.paired_estimate import estimate_paired_effect
from leeway.tuning.saving import measure_saving
from leeway.tuning.schedule import BlockTiming, build_schedule
from leeway.tuning.store import Search
from leeway.tuning.strategy import Forecast
from leeway.tuning.verdict_limits import VerdictLimits

RESULTS_PATH = Path(__file__).with_name("results") / "trials.jsonl"
SEARCH_COUNT, TRUE_GAIN = 50, 0.07
LAG, DEAD_TIME, BASE_GAIN = 10, 3, 0.5  # The integral time equals the lag. Times are in periods.
POLE = np.exp(-1 / LAG)
DIALS = np.linspace(0, 1, 21)
FORECAST = Forecast(tuple(DIALS[::2]), tuple(1 - (1 - DIALS[::2]) ** 1.75), 1.0)
LOAD_TIME, STEP_STD, CALIBRATION_DAYS = 30, 20, 600
WEATHER_STD = 0.35  # Of the logarithm of the load's size, whose correlation time is a day.


class Disturbances(NamedTuple):
    """A load that is the sum of a fluctuation with a drifting size, and of steps."""

    period: float  # Seconds.
    steps_per_day: float = 0
    are_steps_measured: bool = False

    @property
    def day_rows(self) -> int:
        return round(86_400 / self.period)


CASES = {
    "weather": Disturbances(10),
    "weather, slow loop": Disturbances(60),
    "measured upsets": Disturbances(10, 6, are_steps_measured=True),
    "unmeasured upsets": Disturbances(10, 6),
}


class Weather:
    """One plant's disturbances, which continue from each trial to the next."""

    def __init__(self, case: Disturbances, seed: int) -> None:
        self._case, self._rng = case, np.random.default_rng(seed)
        self._states = self._rng.standard_normal(2)

    def sample_loads(self, row_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the load [rows], and the part of it that is measured."""
        case, rng = self._case, self._rng
        size = np.exp(WEATHER_STD * self._sample_drift(0, case.day_rows, row_count))
        is_step = rng.random(row_count) < case.steps_per_day / case.day_rows
        levels = np.r_[0, rng.normal(0, STEP_STD, is_step.sum())][is_step.cumsum()]
        load = size * self._sample_drift(1, LOAD_TIME, row_count) + levels
        return load, levels * case.are_steps_measured

    def _sample_drift(self, index: int, time_constant: float, row_count: int) -> np.ndarray:
        decay, noise = np.exp(-1 / time_constant), self._rng.standard_normal(row_count)
        state = [decay * self._states[index]]
        values = lfilter([(1 - decay**2) ** 0.5], [1, -decay], noise, zi=state)[0]
        self._states[index] = values[-1]
        return values


def compute_steady_costs(load: np.ndarray, gain: float) -> np.ndarray:
    """Return the absolute error [rows] at a constant `gain`, from the closed loop's equation."""
    delayed_pid = gain * (1 - POLE) * np.r_[np.zeros(DEAD_TIME + 1), 1 + 1 / LAG, -1]
    denominator = np.polynomial.polynomial.polyadd(np.convolve([1, -1], [1, -POLE]), delayed_pid)
    return np.abs(lfilter((1 - POLE) * np.array([0, 1, -1]), denominator, load))


def simulate_costs(loads: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return the absolute error under changing `gains`. All have shape [rows, plants]."""
    outputs = np.zeros((len(loads) + 1, loads.shape[1]))
    actions = np.zeros((len(loads) + DEAD_TIME + 1, loads.shape[1]))
    for row, (load, gain) in enumerate(zip(loads, gains, strict=True)):
        move = gain * (outputs[row - 1] - (1 + 1 / LAG) * outputs[row])
        actions[row] = actions[row - 1] + move
        outputs[row + 1] = POLE * outputs[row] + (1 - POLE) * (actions[row - DEAD_TIME] + load)
    return np.abs(outputs[1:])


class Calibration(NamedTuple):
    gains: np.ndarray  # The controller's gain at each of `DIALS`.
    savings: np.ndarray  # The long-run saving there, as a fraction.
    daily_variation: float  # The coefficient of variation of a day's cost at dial 0.
    single_dial_days: float  # In which alternating one-day trials find the saving half of the time.

    @classmethod
    def from_case(cls, case: Disturbances) -> Calibration:
        load = Weather(case, 2**31).sample_loads(CALIBRATION_DAYS * case.day_rows)[0]

        def compute_daily_costs(gain: float) -> np.ndarray:
            return compute_steady_costs(load, gain).reshape(-1, case.day_rows).mean(axis=1)

        base = compute_daily_costs(BASE_GAIN)

        def compute_saving(gain: float) -> float:
            return 1 - compute_daily_costs(gain).mean() / base.mean()

        top = brentq(lambda x: compute_saving(x) - TRUE_GAIN, BASE_GAIN, 1, xtol=1e-4)
        gains = BASE_GAIN + (top - BASE_GAIN) * np.interp(DIALS, FORECAST.dials, FORECAST.gains)
        savings = np.interp(gains, gains[::5], [compute_saving(gain) for gain in gains[::5]])
        # The most favorable reading of single-dial trials: the best dial is known, days alternate,
        # and one test at 5% is made after a number of days that was fixed in advance.
        differences = base[:-1] - compute_daily_costs(top)[1:]
        days = 2 * (1.645 * differences.std() / (TRUE_GAIN * base.mean())) ** 2
        return cls(gains, savings, base.std() / base.mean(), days)


def run_searches(
    case: Disturbances, truth: Calibration, is_null: bool, seeds: range
) -> dict[str, float]:
    """Run one default search for each of `seeds`, all in step, and summarize their outcomes."""
    limits, weathers = VerdictLimits(forecast=FORECAST), [Weather(case, seed) for seed in seeds]
    searches = [Search(strategy="autopilot", budget=10, max_dial=1, seed=seed) for seed in seeds]
    timing = BlockTiming(DEAD_TIME + 4 * LAG, case.period)
    days, days_to_proof = np.zeros(len(seeds)), np.full(len(seeds), np.inf)
    while True:
        asked = [ask_tell.ask(search, limits) for search in searches]
        if not (active := [index for index, x in enumerate(asked) if not x.final]):
            break
        loads, dials, measured = {}, {}, {}
        for index in active:
            search = searches[index]
            schedule = build_schedule(asked[index].dial, search.trials, timing, search.seed)
            dials[index] = np.repeat(schedule.dials, schedule.block_rows)
            loads[index], measured[index] = weathers[index].sample_loads(schedule.rows)
        gains = np.interp(_stack_columns(dials), DIALS, truth.gains)
        for index, costs in zip(
            active, simulate_costs(_stack_columns(loads), gains).T, strict=True
        ):
            search, dial = searches[index], asked[index].dial
            rewards = -costs[: len(dials[index])]
            rewards /= 1 - is_null * np.interp(dials[index], DIALS, truth.savings)
            arguments = rewards, dials[index], measured[index][:, None], dial, timing
            paired = estimate_paired_effect(*arguments) if dial else None
            ask_tell.tell(search, ask_tell.TrialResult(rewards.mean(), dial, False, None, paired))
            days[index] += len(rewards) / case.day_rows
            if np.isinf(days_to_proof[index]) and _is_shown_better(search, limits):
                days_to_proof[index] = days[index]

    savings = [measure_saving(x.trials, y.dial, None) for x, y in zip(searches, asked, strict=True)]
    true_savings = np.interp([x.dial for x in asked], DIALS, truth.savings) * (not is_null)
    is_covered = [
        saving.low <= true_saving * -saving.baseline <= saving.high
        for saving, true_saving in zip(savings, true_savings, strict=True)
        if saving
    ]
    return {
        "intervals": len(is_covered),
        "hold": int(sum(is_covered)),
        "better at the end": sum(bool(saving and saving.better) for saving in savings),
        "better at any time": int(np.isfinite(days_to_proof).sum()),
        "days to better": float(np.quantile(days_to_proof, 0.5, method="higher")),
        "days in all": float(np.median(days)),
        "true saving": float(true_savings.mean()),
    }


def _is_shown_better(search: Search, limits: VerdictLimits) -> bool:
    """Return whether `tune` would now report a saving whose interval is above 0."""
    savings = {t.dial: measure_saving(search.trials, t.dial, None) for t in search.trials}
    shown_dials = [dial for dial, saving in savings.items() if saving and saving.better]
    return bool(shown_dials) and ask_tell.choose_dial(search, limits).dial in shown_dials


def _stack_columns(columns: dict[int, np.ndarray]) -> np.ndarray:
    row_count = max(map(len, columns.values()))
    return np.column_stack([np.pad(x, (0, row_count - len(x))) for x in columns.values()])


def _round_figure(value: float) -> float | None:
    return round(value, 3) if np.isfinite(value) else None


def main() -> None:
    rows = []
    for name, case in CASES.items():
        truth = Calibration.from_case(case)
        reference = {
            "daily variation": truth.daily_variation,
            "one-day trials' days": truth.single_dial_days,
        }
        for is_null in (False, True):
            first_seed = 1000 * (1 + len(rows))  # Development used seeds below 1000.
            seeds = range(first_seed, first_seed + SEARCH_COUNT)
            label = {"disturbances": name, "gain": "none" if is_null else f"{TRUE_GAIN:.0%}"}
            figures = run_searches(case, truth, is_null, seeds) | reference
            rows.append(label | {key: _round_figure(value) for key, value in figures.items()})
    RESULTS_PATH.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print_table([*rows[0]], [[*row.values()] for row in rows])


if __name__ == "__main__":
    main()
