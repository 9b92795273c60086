"""Fits models with SIPPY, in a Python environment that has `sippy-unipi`.

Standard input is a JSON list of argument lists of `fit_model`. The last line of standard output is
the list of its results.
"""

import json
import sys
import time

import numpy as np
from scipy.signal import lfilter
from sippy_unipi import system_identification


def fit_model(
    outputs: list[float], inputs: list[float], method: str, orders: list[int], length: int
) -> tuple[list[float], float]:
    """Return `length` samples of the model's step response, and the fit's processor seconds."""
    signals, start = (np.array(outputs), np.array(inputs)), time.process_time()
    model = system_identification(*signals, method, "MeanVal", **{f"{method}_orders": orders})
    seconds = time.process_time() - start
    numerator, denominator = model.G.num[0][0], model.G.den[0][0]
    numerator = np.pad(numerator, (len(denominator) - len(numerator), 0))
    return lfilter(numerator, denominator, np.ones(length)).tolist(), seconds


if __name__ == "__main__":
    print(json.dumps([fit_model(*arguments) for arguments in json.load(sys.stdin)]))
