"""An identified model for python-control: as JSON arguments of its `tf`, and as a system."""

from typing import Any

import numpy as np

from leeway.errors import InputError
from leeway.sysid.plant_model import PlantModel
from leeway.sysid.transfer_function import build_polynomials


def build_model_document(model: PlantModel, period: float) -> dict[str, Any]:
    """Return the discrete transfer function matrix, in descending powers of z.

    Args:
        model: The identified plant.
        period: The sampling period, in seconds.
    """
    polynomials = [[_convert_to_powers_of_z(x) for x in row] for row in model.parameters]
    return {
        "inputs": model.inputs,
        "outputs": model.outputs,
        "dt": period,
        "num": [[numerator for numerator, _ in row] for row in polynomials],
        "den": [[denominator for _, denominator in row] for row in polynomials],
        "identifiable": model.is_identifiable.tolist(),
    }


def convert_to_state_space(document: dict[str, Any]) -> Any:
    """Return the `control.StateSpace` of a result of `build_model_document`.

    It is assembled from the single responses, because python-control needs Slycot to convert or
    simulate a matrix of transfer functions.
    """
    try:
        import control  # Optional, and slow to import.
    except ImportError as error:
        raise InputError("to_control needs python-control. Run: pip install control") from error
    inputs, outputs, period = (document[key] for key in ("inputs", "outputs", "dt"))
    rows, columns = np.indices((len(outputs), len(inputs))).reshape(2, -1)
    responses = (
        control.ss(control.tf(document["num"][i][j], document["den"][i][j], period))
        for i, j in zip(rows, columns, strict=True)
    )
    system = (
        np.eye(len(outputs))[:, rows] * control.append(*responses) * np.eye(len(inputs))[columns]
    )
    return control.ss(*control.ssdata(system), period, inputs=inputs, outputs=outputs)


def _convert_to_powers_of_z(parameters: np.ndarray) -> tuple[list[float], list[float]]:
    polynomials = [np.trim_zeros(x, "b") for x in build_polynomials(parameters)]
    if not len(polynomials[0]):
        return [0.0], [1.0]
    length = max(map(len, polynomials))
    numerator, denominator = (np.pad(x, (0, length - len(x))) for x in polynomials)
    return np.trim_zeros(numerator, "f").tolist(), denominator.tolist()
