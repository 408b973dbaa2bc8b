"""JSON Schemas of the files that users write, for their editors."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema


class _AsTyped(GenerateJsonSchema):
    def str_schema(self, schema: Any) -> dict[str, Any]:
        """Our reader keeps `1.10` and `true` as text; an editor's does not."""
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def default_schema(self, schema: Any) -> dict[str, Any]:
        """Defaults are held in base units, which a file may not use."""
        return self.generate_inner(schema["schema"])

    def model_schema(self, schema: Any) -> dict[str, Any]:
        model, found = schema["cls"], super().model_schema(schema)
        keys = found["properties"]
        for section in model.sections:
            keys[section] = {"anyOf": [keys[section], {"type": "null"}]}
        if "counters" in keys and "disk" in keys:  # any other resource is a counter
            found["additionalProperties"] = {"type": "integer"}
        short_form = keys.get("source") or keys.get("choice", {}).get("items")
        return {"anyOf": [short_form, found]} if short_form else found

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema(kind: Any) -> dict[str, Any]:
    schema = TypeAdapter(kind).json_schema(schema_generator=_AsTyped)
    return {"$schema": _AsTyped.schema_dialect} | schema
