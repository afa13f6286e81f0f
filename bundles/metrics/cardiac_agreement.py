"""Agreement between the cardiac function of predicted masks and that of their labels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from bundles.io.case_names import get_cine_id
from bundles.metrics.cardiac import STROKE_VOLUME, compute_structure_function, list_function_measures
from bundles.metrics.cardiac_structures import LEFT_VENTRICLE, is_ventricle
from bundles.metrics.measurement_rows import VOLUME, Measure, format_column_name, round_value

_LIMIT_Z_SCORE = 1.96  # 95% limits of agreement (Bland-Altman)


class _ValuePair(NamedTuple):
    """One measure, of the label and of the predicted mask."""

    true: float
    predicted: float


class _Heart(NamedTuple):
    """The cases of one heart. `phases` has the volume of each structure in ml, for each of them."""

    name: str
    site: str | None
    phases: list[dict[str, _ValuePair]]


def compute_cardiac_agreement(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Compute the Bland-Altman statistics of each cardiac measure.

    Two cases are the end-diastole and end-systole of one heart if they are named as its phases, and share a site,
    a directory and a voxel volume. Other cases give only volumes.

    Args:
        rows: the rows of `scores.csv`.

    Returns:
        For each measure: "measure", "unit", "bias" (the mean of predicted minus true), "limits" (of agreement, or None
        for one heart), "absolute_error" (the mean), and "pairs" of [heart, true value, predicted value].
    """
    pairs_by_measure = defaultdict(list)
    for heart in _group_by_heart(rows):
        for structure, measure, values in _measure_heart(heart):
            if measure != STROKE_VOLUME:  # its error is the difference between the errors of two reported volumes
                pairs_by_measure[f"{structure} {measure.name}", measure.unit].append([heart.name, *values])
    return [_summarize_pairs(name, unit, pairs) for (name, unit), pairs in pairs_by_measure.items()]


def build_cardiac_function_rows(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Build the rows of `cardiac_function.csv`: one for each heart that has two phases.

    Args:
        rows: the rows of `scores.csv`.

    Returns:
        Rows with "patient", "site", and a `true_` and a `predicted_` column for each measure. The values of a
        ventricle that the label lacks are None.
    """
    measures = list_function_measures(dict.fromkeys(row["class"] for row in rows))
    function_rows = []
    for heart in _group_by_heart(rows):
        if len(heart.phases) != 2:
            continue
        values_by_measure = {(structure, measure): values for structure, measure, values in _measure_heart(heart)}
        function_row: dict[str, Any] = {"patient": heart.name, "site": heart.site}
        for structure, measure in measures:
            column = format_column_name(structure, *measure)
            values = values_by_measure.get((structure, measure))
            function_row[f"true_{column}"] = round_value(values.true) if values else None
            function_row[f"predicted_{column}"] = round_value(values.predicted) if values else None
        function_rows.append(function_row)
    return function_rows


def build_agreement_table(results: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Format the result of `compute_cardiac_agreement` as rows of text, starting with the header."""
    table = [["measure", "unit", "hearts", "mean absolute error", "bias", "95% limits of agreement"]]
    for result in results:
        heart_count = str(len(result["pairs"]))
        absolute_error = f"{result['absolute_error']:.1f}"
        bias = f"{result['bias']:+.1f}"
        limits = "{:+.1f} to {:+.1f}".format(*result["limits"]) if result["limits"] else "-"
        table.append([result["measure"], result["unit"], heart_count, absolute_error, bias, limits])
    return table


def _group_by_heart(rows: Sequence[Mapping[str, Any]]) -> Iterator[_Heart]:
    """Yield the hearts of the cases that have a voxel volume and a left ventricle."""
    volumes_by_case: dict[str, dict[str, _ValuePair]] = defaultdict(dict)
    first_rows: dict[str, Mapping[str, Any]] = {}
    for row in rows:
        if voxel_ml := row.get("voxel_ml"):
            volumes = _ValuePair(float(row["true_size"] * voxel_ml), float(row["predicted_size"] * voxel_ml))
            volumes_by_case[row["case"]][row["class"]] = volumes
            first_rows.setdefault(row["case"], row)
    cases_by_key = defaultdict(list)
    for case, row in first_rows.items():
        if LEFT_VENTRICLE in volumes_by_case[case]:
            cine_id = get_cine_id(case)
            name = case if cine_id is None else cine_id
            cases_by_key[name, PurePosixPath(case).parent, row.get("site")].append(case)
    for (name, _, site), cases in cases_by_key.items():
        voxel_volumes = [first_rows[case]["voxel_ml"] for case in cases]
        if math.isclose(min(voxel_volumes), max(voxel_volumes), rel_tol=1e-4):
            yield _Heart(name or cases[0], site, [volumes_by_case[case] for case in cases])
        else:
            for case in cases:
                yield _Heart(case, site, [volumes_by_case[case]])


def _measure_heart(heart: _Heart) -> Iterator[tuple[str, Measure, _ValuePair]]:
    """Yield the cardiac function of a heart with two phases, or else the volumes in each phase."""
    if len(heart.phases) != 2:
        for phase in heart.phases:
            for structure, volumes in phase.items():
                yield structure, Measure(VOLUME, "ml"), volumes
        return
    end_systole, end_diastole = sorted(heart.phases, key=lambda phase: phase[LEFT_VENTRICLE].true)
    for structure, diastolic_volumes in end_diastole.items():
        if is_ventricle(structure) and not diastolic_volumes.true:
            continue
        systolic_volumes = end_systole[structure]
        true_values = compute_structure_function(structure, diastolic_volumes.true, systolic_volumes.true)
        predictions = compute_structure_function(structure, diastolic_volumes.predicted, systolic_volumes.predicted)
        for measure, true_value in true_values.items():
            yield structure, measure, _ValuePair(true_value, predictions[measure])


def _summarize_pairs(measure_name: str, unit: str, pairs: list[list[Any]]) -> dict[str, Any]:
    """Compute one element of the result of `compute_cardiac_agreement`."""
    errors = np.array([predicted_value - true_value for _, true_value, predicted_value in pairs])
    bias = float(errors.mean())
    limits = None
    if len(errors) > 1:
        half_width = _LIMIT_Z_SCORE * float(errors.std(ddof=1))
        limits = [bias - half_width, bias + half_width]
    return {
        "measure": measure_name,
        "unit": unit,
        "bias": bias,
        "limits": limits,
        "absolute_error": float(np.abs(errors).mean()),
        "pairs": pairs,
    }
