"""Validates YAML items with pydantic, and reports each error at the line of the invalid value."""

from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from nexus_bench.errors import InputError, format_suggestion
from nexus_bench.spec.yaml_parser import YamlItem

_PydanticModel = TypeVar("_PydanticModel", bound=BaseModel)
_LIST_HINT = "A list goes in brackets: [a, b]."


def validate_item(
    cls: type[_PydanticModel], item: YamlItem, description: str, noun: str = "key"
) -> _PydanticModel:
    """Return `item` as an instance of `cls`, or raise InputError.

    Args:
        cls: The pydantic model.
        item: A YAML mapping.
        description: What errors call the mapping, such as 'optimizer "lion"'.
        noun: What errors call one of its keys, such as "option".
    """
    allows_extra = cls.model_config.get("extra") == "allow"
    for key, value in item.as_dict(description).items():
        if key not in cls.model_fields and not allows_extra:
            raise value.create_error(
                f'{description} has no {noun} "{key}". {format_suggestion(key, cls.model_fields)}'
            )
    # YAML reads None as a string. In a plug-in's extra options, "none" must remain a string.
    values = {
        key: None
        if _is_none_literal(value, is_case_sensitive=key not in cls.model_fields)
        else value
        for key, value in (item.to_python() or {}).items()
    }
    try:
        return cls.model_validate(values)
    except ValidationError as error:
        raise _convert_validation_error(error, item, description, noun) from None
    except OSError as error:  # an option names a file
        raise item.create_error(f"{description}: {error.filename}: {error.strerror}.") from None


def match_name(
    item: YamlItem, description: str, names: Iterable[str], patterns: Iterable[str] = ()
) -> str:
    """Return the one of `names` that `item` matches, ignoring case and separators.

    An error's suggestions also include `patterns`, the formats of names such as "hf:ID".
    """
    valid = {normalize_name(name): name for name in names}
    suggestions = [*valid.values(), *sorted(patterns)]
    if not isinstance(item.value, str):
        raise item.create_error(
            f"{description} must be a name, not {item.format_value()}. "
            f"{format_suggestion('', suggestions)}"
        )
    if ", " in item.value:
        raise item.create_error(f"{description} {item.format_value()} is unknown. {_LIST_HINT}")
    if normalize_name(item.value) not in valid:
        raise item.create_error(
            f"{description} {item.format_value()} is unknown. "
            f"{format_suggestion(item.value, suggestions)} (nexus-bench list shows all)"
        )
    return valid[normalize_name(item.value)]


def normalize_name(name: str) -> str:
    """Return `name` in lower case, without hyphens, underscores and spaces."""
    return "".join(name.lower().replace("-", " ").replace("_", " ").split())


def _is_none_literal(value: Any, is_case_sensitive: bool) -> bool:
    return isinstance(value, str) and (
        value == "None" if is_case_sensitive else value.lower() == "none"
    )


def _convert_validation_error(
    error: ValidationError, item: YamlItem, description: str, noun: str
) -> InputError:
    # A union type reports one error per member. Prefer the deepest error, and then one that is
    # not a type error.
    errors = error.errors()
    best_error = max(
        (e for e in errors if e["loc"][:1] == errors[0]["loc"][:1]),
        key=lambda e: (len(e["loc"]), not e["type"].endswith("_type")),
    )
    invalid_item = item.find_deepest(
        [*best_error["loc"][:1], *(part for part in best_error["loc"] if isinstance(part, int))]
    )
    cause = best_error["msg"].removeprefix("Value error, ")
    cause = cause[0].lower() + cause[1:]
    if not best_error["loc"]:
        return invalid_item.create_error(f"{description}: {cause}.")
    key = best_error["loc"][0]
    if best_error["type"] == "missing" and len(best_error["loc"]) == 1:
        return invalid_item.create_error(f'{description} needs "{key}".')
    if best_error["type"] in ("missing", "tuple_type") or cause.startswith("tuple"):
        return invalid_item.create_error(
            f"{key} in {description} must be a list of two, such as [0.9, 0.95]."
        )
    if best_error["type"] == "literal_error" and isinstance(invalid_item.value, str):
        valid = best_error["ctx"]["expected"].split("'")[1::2]
        if valid:
            return invalid_item.create_error(
                f"{key} {invalid_item.format_value()} is unknown. "
                f"{format_suggestion(invalid_item.value, valid)}"
            )
    cause = f"{key} in {description} cannot be {invalid_item.format_value()}: {cause}."
    if isinstance(invalid_item.value, list) and noun == "option":
        return invalid_item.create_error(f"{cause} To try several, write `{{sweep: [...]}}`.")
    if isinstance(invalid_item.value, str) and ", " in invalid_item.value:
        return invalid_item.create_error(f"{cause} {_LIST_HINT}")
    return invalid_item.create_error(cause)
