"""Rendering results as one self-contained HTML page."""

import base64
from typing import Any

import jinja2
import numpy as np

from facenym.evaluation.reports.audit_result import AuditResult
from facenym.evaluation.reports.formatting import format_number, list_columns
from facenym.evaluation.reports.tables import Table, build_paper_tables, get_row_values
from facenym.media.image_encoding import encode_image
from facenym.types import Image

_RECOGNIZER_METRIC_LABELS = {
    "eer": "EER",
    "auc": "AUC",
    "false_match": "false match",
    "iar": "IAR",
    "sim": "Sim",
    "sim_absolute": "|Sim|",
    "excess_sim": "excess Sim",
    "link_auc": "link AUC",
    "div": "Div",
    "odv": "ODV",
    "key_link_auc": "link AUC of keys",
    "retrieval": "retrieval",
    "negated_retrieval": "negated retrieval",
    "temporal_mean": "temporal mean",
    "temporal_spread": "temporal spread",
}
_UTILITY_METRIC_LABELS = {
    "photos": "photos",
    "written": "written",
    "detected": "detected",
    "pitch_error": "pitch error",
    "roll_error": "roll error",
    "yaw_error": "yaw error",
    "expression": "expression",
    "expression_by_chance": "by chance",
    "same_sex": "same sex",
    "age_error": "age error",
    "fd_dinov2": "FD (DINOv2)",
    "fid": "FID",
}
_DECIMALS = {
    "photos": 0,
    **dict.fromkeys(["odv", "age_error", "fd_dinov2", "fid"], 1),
    **dict.fromkeys(["pitch_error", "roll_error", "yaw_error"], 2),
    **dict.fromkeys(["eer", "false_match", "iar", "div", "retrieval", "negated_retrieval"], 4),
}
_DEFAULT_DECIMALS = 3


def _build_tables(scores_by_row: dict[str, Any], recognizers: list[str]) -> list[Table]:
    layouts = {f"Under {name}": [(name, metric) for metric in _RECOGNIZER_METRIC_LABELS] for name in recognizers}
    layouts["Pose, expression and realism"] = [("", metric) for metric in _UTILITY_METRIC_LABELS]
    return [
        Table(title, columns, [(label, get_row_values(scores, columns)) for label, scores in scores_by_row.items()])
        for title, columns in layouts.items()
    ]


def _format_metric(value: float | None, metric: str) -> str:
    return "" if value is None else f"{value:.{_DECIMALS.get(metric, _DEFAULT_DECIMALS)}f}"


def _to_svg_points(roc: list[list[float]]) -> str:
    """Map `roc` to the coordinates of the axes in faces.html."""
    return " ".join(f"{440 + 100 * np.log10(far):.1f},{270 - 260 * tar:.1f}" for far, tar in roc)


def _to_data_url(image: Image) -> str:
    return "data:image/webp;base64," + base64.b64encode(encode_image(image, ".webp")).decode()


def _load_template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    filters = _format_metric, _to_svg_points, _to_data_url, format_number, list_columns
    environment.filters |= {function.__name__.lstrip("_"): function for function in filters}
    return environment.get_template(name)


def render_audit_report(results: dict[str, Any], audit: AuditResult) -> str:
    """Return the HTML for an audit's `results`, with the notes and images of `audit`."""
    return _load_template("audit.html").render(results=results, audit=audit)


def render_faces_report(results: dict[str, Any], contact_sheets: dict[str, Image], figures: dict[str, Image]) -> str:
    """Return the HTML for the `results` of the `faces` protocol, with `contact_sheets` by method and `figures`."""
    methods, recognizers, by_group = results["methods"], list(results["judges"]), {}
    for name, scores in methods.items():
        rows = {f"{key}: {group}": row for key, groups in scores["groups"].items() for group, row in groups.items()}
        by_group[name] = _build_tables(rows, recognizers)
    return _load_template("faces.html").render(
        results=results,
        labels=_RECOGNIZER_METRIC_LABELS | _UTILITY_METRIC_LABELS,
        overall=_build_tables(methods, recognizers),
        paper=build_paper_tables(methods, recognizers),
        by_group=by_group,
        contact_sheets=contact_sheets,
        figures=figures,
    )
