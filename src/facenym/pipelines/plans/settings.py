"""The options that a plan fixes when it is analyzed."""

import json
from dataclasses import replace
from typing import Any

from facenym.errors import UsageError
from facenym.pipelines.options import Options
from facenym.pipelines.plans.store import PlanStore

_STORED_OPTIONS = "context", "generator", "sampler", "margin", "traits", "aim", "start", "end"
_SELECTION_OPTIONS = "as_name", "keep", "only", "picks", "people", "seed"
ANALYSIS_OPTIONS = *_STORED_OPTIONS, "as_name", "keep", "only", "boxes", "defer_drawing", "overwrite"
"""All that `analyze` takes."""


def write_settings(store: PlanStore, options: Options, inputs: list[str]) -> None:
    """Store the options that later identities and renders must share, and the relative paths `inputs`."""
    values = {name: getattr(options, name) for name in _STORED_OPTIONS}
    store.add_record("settings", json.dumps({"options": values, "inputs": inputs}).encode())


def read_settings(store: PlanStore) -> tuple[dict[str, Any], list[str]]:
    """Return the option values and the inputs given to `write_settings`."""
    record = json.loads(store.read_record("settings"))
    return record["options"], record["inputs"]


def apply_settings(store: PlanStore, options: Options) -> Options:
    """Return `options` with the stored values. Raise UsageError for an option that contradicts the plan."""
    options.reject_options(_SELECTION_OPTIONS, "not with --plan, which decides this; edit the plan, or analyze again")
    values = read_settings(store)[0]
    for name, value in values.items():
        if getattr(options, name) not in (value, getattr(Options, name)):
            raise UsageError(f"the plan was analyzed with {name} {value!r}, not {getattr(options, name)!r}")
    return replace(options, **values)
