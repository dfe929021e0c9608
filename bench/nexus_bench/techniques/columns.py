"""The layouts that a table may have, and the `columns` option that names their columns."""

from typing import Any, NamedTuple, Self

from pydantic import model_serializer, model_validator

from nexus_bench.errors import format_suggestion
from nexus_bench.records.criteria import InputModel


class ColumnLayout(NamedTuple):
    """The fields that make one example. The last required field holds what is scored."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def fields(self) -> tuple[str, ...]:
        return self.required + self.optional


_CHAT_FIELDS = ("system", "tools", "functions", "chat_template_kwargs")
TEXT = ColumnLayout(("text",))
COMPLETION = ColumnLayout(("prompt", "completion"), _CHAT_FIELDS)
CHAT = ColumnLayout(("messages",), _CHAT_FIELDS)
ALPACA = ColumnLayout(("instruction", "output"), ("input", "history", *_CHAT_FIELDS))
LABELED_TEXT = ColumnLayout(("text", "label"))  # lm uses it only if `columns` names a label
SOURCE_TARGET = ColumnLayout(COMPLETION.required)
LAYOUTS = (TEXT, COMPLETION, CHAT, ALPACA)


def get_default_column_names(field: str) -> tuple[str, ...]:
    """Return the lowercase column names that supply `field` unless `columns` names another."""
    aliases = {"messages": ("conversations", "conversation"), "label": ("labels",)}
    return (field, *aliases.get(field, ()))


class Columns(InputModel):
    """For each field of an example, the name of the table's column that holds it."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    label: str | None = None
    instruction: str | None = None
    input: str | None = None
    output: str | None = None
    system: str | None = None
    tools: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_fields(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError(
                "write {FIELD: COLUMN}, such as {prompt: question, completion: answer}"
            )
        for field in value:
            if field not in cls.model_fields:
                hint = format_suggestion(str(field), cls.model_fields).rstrip(".")
                raise ValueError(f'"{field}" is not a field; write FIELD: COLUMN. {hint}')
        return value

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if not self.get_layouts():
            raise ValueError(
                f"{' and '.join(self.get_mapping())} belong to different layouts. Name text, "
                "text and label, prompt and completion, messages, or instruction and output"
            )
        return self

    @model_serializer
    def get_mapping(self) -> dict[str, str]:
        """Return the column name of each field that is set."""
        return {field: name for field, name in self if name is not None}

    def get_layouts(self) -> list[ColumnLayout]:
        """Return the layouts that have every field that is set."""
        layouts = [LABELED_TEXT] if self.label else LAYOUTS
        return [layout for layout in layouts if self.get_mapping().keys() <= set(layout.fields)]
