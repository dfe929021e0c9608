"""The JSON Schema of a matrix file, for editors. It lists only the canonical spelling of a name."""

import inspect
from typing import Any, get_args

from pydantic import BaseModel

from nexus_bench.records.criteria import GateThresholds
from nexus_bench.records.metrics import Measure
from nexus_bench.spec.claims import ClaimInput, load_claim_catalog
from nexus_bench.spec.matrix import MatrixHeader
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.trackers import TRACKERS
from nexus_bench.spec.tuning import TuneInput
from nexus_bench.techniques import REGISTRIES, Registry
from nexus_bench.techniques.component import ExternalComponent
from nexus_bench.techniques.plugin import Plugin

Schema = dict[str, Any]


def build_matrix_schema() -> Schema:
    """Return the JSON Schema of a matrix file."""
    claim = ClaimInput.model_json_schema()
    definitions = claim.pop("$defs")
    for setting, schema in _get_properties(Settings).items():
        value = _build_component_schema(REGISTRIES[setting]) if setting in REGISTRIES else schema
        definitions[setting] = _allow_sweep(value)
    references = {setting: {"$ref": f"#/$defs/{setting}"} for setting in Settings.model_fields}
    axes = _build_object_schema(
        {setting: _allow_list(schema) for setting, schema in references.items()}
    )
    # A selector may also give a label, which can be any text.
    selector = _build_object_schema({setting: {} for setting in references})
    claims = [{"enum": list(load_claim_catalog())}, claim]
    settings = _build_object_schema(references)
    group = _build_object_schema(
        {
            "base": settings,
            "ladder": _allow_list(settings),
            "claims": _allow_list({"anyOf": claims}),
        }
    )
    keys = {
        **_get_properties(MatrixHeader),
        "base": settings,
        "ladder": _allow_list(settings),
        "matrix": axes,
        "exclude": _allow_list(selector),
        "include": _allow_list(axes),
        "baseline": selector,
        "measure": _allow_list({"enum": list(get_args(Measure))}),
        "export": _allow_list({"enum": list(TRACKERS)}),
        "tune": {"anyOf": [TuneInput.model_json_schema(), {"type": ["integer", "boolean"]}]},
        "claims": _allow_list({"anyOf": [*claims, group]}),
        "gate": GateThresholds.model_json_schema(),
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A nexus-bench matrix",
        **_build_object_schema(keys),
        "$defs": definitions,
    }


def _build_component_schema(registry: Registry) -> Schema:
    alternatives: list[Schema] = []
    for name, cls in registry.items():
        name_schema: Schema = {"description": inspect.getdoc(cls)}
        if issubclass(cls, ExternalComponent):
            name_schema |= {"type": "string", "pattern": f"^(?:{cls.pattern})$"}
        else:
            name_schema |= {"const": name}
        options = {option: _allow_sweep(schema) for option, schema in _get_properties(cls).items()}
        mapping = _build_object_schema(
            {"name": name_schema, "label": {"type": "string"}, **options}
        )
        if issubclass(cls, Plugin):
            mapping |= {"additionalProperties": True, "required": ["name"]}
        alternatives += [name_schema, mapping]
    return {"anyOf": alternatives}


def _get_properties(cls: type[BaseModel]) -> dict[str, Schema]:
    properties: dict[str, Schema] = cls.model_json_schema()["properties"]
    for schema in properties.values():
        if {"type": "null"} in schema.get("anyOf", ()):
            schema["anyOf"].append({"const": "none"})
    return properties


def _build_object_schema(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _allow_list(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "array", "items": schema}]}


def _allow_sweep(schema: Schema) -> Schema:
    sweep = _build_object_schema({"sweep": {"type": "array", "items": schema, "minItems": 1}})
    return {"anyOf": [schema, {**sweep, "required": ["sweep"]}]}
