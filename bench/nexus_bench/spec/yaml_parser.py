"""Parses YAML 1.2 into a tree in which every value has its source location, for error messages."""

import codecs
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from nexus_bench.errors import InputError, format_suggestion

MAX_BYTES = 1_000_000
MAX_VALUES = 500_000  # with aliases expanded; no file within MAX_BYTES has more without them
MAX_DEPTH = 32
MAX_CELLS = 10_000

# YAML allows a tab anywhere except in indentation, but ruamel accepts one only inside brackets.
_INDENT_OR_TAB = re.compile(r"^([ \t]++(?=[^\s#]))|\t", re.MULTILINE)


class LineError(Exception):
    """An error in the YAML text. `line` counts from 0, as in ruamel."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def decode_text(content: bytes) -> str:
    """Decode `content` as UTF-16 if it starts with that byte order mark, and otherwise as UTF-8."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start)
        raise LineError(line, f"not YAML text in UTF-8 or UTF-16: {error.reason}.") from None


def compose_document(text: str, yaml: YAML) -> Node | None:
    """Return the root node of the only non-empty document in `text`, or None if there is none."""
    yaml.composer.warn_double_anchors = False  # YAML allows an anchor to be redefined
    try:
        roots = yaml.compose_all(_INDENT_OR_TAB.sub(lambda match: match[1] or " ", text))
        documents: list[Node] = list(
            islice((root for root in roots if root.start_mark.index < root.end_mark.index), 2)
        )
    except ReaderError as error:
        cause = f"not YAML text in UTF-8 or UTF-16: {str(error).splitlines()[0]}."
        raise LineError(text.count("\n", 0, error.position), cause) from None
    except (AssertionError, ValueError, OverflowError) as error:  # for %YAML 1.3, or "\UFFFFFFFF"
        raise LineError(0, f"not valid YAML: {error}.") from None
    if len(documents) > 1:
        raise LineError(documents[1].start_mark.line, "a second document starts here. Keep one.")
    return next(iter(documents), None)


def read_string(node: ScalarNode, text: str) -> str:
    """Return the value of a string node, with the tabs that `compose_document` replaced."""
    value: str = node.value
    if "\t" in (source := text[node.start_mark.index : node.end_mark.index]):
        if node.style:  # quoted, or a block scalar
            value = YAML(typ="safe", pure=True).compose(source).value
        elif len(source) == len(value):
            value = source
    # JSON writes an emoji as a surrogate pair, which this joins.
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def convert_syntax_error(error: MarkedYAMLError, text: str) -> LineError:
    """Return ruamel's `error` as a `LineError`, with a hint for tabs and no-break spaces."""
    context = hint = ""
    if error.context and error.context_mark:
        context = f" {error.context} from line {error.context_mark.line + 1}"
    if "'\\t'" in str(error.problem):
        hint = " Indent with spaces."
    elif (offset := text.find("\N{NO-BREAK SPACE}")) >= 0:  # common in text from web pages
        line_number = text.count("\n", 0, offset) + 1
        hint = f" Line {line_number} has a no-break space, which is not whitespace in YAML."
    line = error.problem_mark.line if error.problem_mark else 0
    return LineError(line, f"not valid YAML: {error.problem}{context}.{hint}")


@dataclass(frozen=True)
class YamlItem:
    """A YAML value and its location, such as "matrix.yaml:7"."""

    value: Any  # a scalar, a list of items, or a dict of items
    location: str

    def create_error(self, cause: str) -> InputError:
        return InputError(f"{self.location}: {cause}")

    def to_python(self) -> Any:
        if isinstance(self.value, dict):
            return {key: item.to_python() for key, item in self.value.items()}
        if isinstance(self.value, list):
            return [item.to_python() for item in self.value]
        return self.value

    def find_deepest(self, path: Sequence[str | int]) -> "YamlItem":
        """Return the deepest item that exists along `path`."""
        try:
            return self.value[path[0]].find_deepest(path[1:])  # type: ignore[no-any-return]
        except (LookupError, TypeError, AttributeError):
            return self

    def as_list(self) -> list["YamlItem"]:
        """Return the value as a list: a single value as a list of one, and null as empty."""
        if self.value is None:
            return []
        return self.value if isinstance(self.value, list) else [self]

    def as_dict(self, description: str) -> dict[str, "YamlItem"]:
        """Return the value as a mapping. `description` names it in the error for any other type."""
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.create_error(
                f"{description} must be a mapping of `key: value`, not {self.format_value()}."
            )
        return self.value

    def require_keys(self, description: str, keys: Iterable[str]) -> dict[str, "YamlItem"]:
        """Return the value as a mapping, and reject every key that is not in `keys`."""
        valid = list(keys)
        for key, item in self.as_dict(description).items():
            if key not in valid:
                raise item.create_error(
                    f'{description} has no key "{key}". {format_suggestion(key, valid)}'
                )
        return self.as_dict(description)

    def format_value(self) -> str:
        if isinstance(self.value, dict | list):
            return "a mapping" if isinstance(self.value, dict) else "a list"
        return "nothing" if self.value is None else f'"{str(self.value)[:80]}"'


def read_document(path: Path, shown_as: str) -> YamlItem:
    """Parse the file at `path`. Errors refer to it as `shown_as`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{shown_as}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{shown_as}: is larger than 1 MB, the limit for a matrix.")
    return parse_yaml(content, shown_as + ":{line}")


def parse_yaml(content: bytes, location: str) -> YamlItem:
    """Parse `content`. Errors start with `location`, whose "{line}" suffix is filled in."""
    return _YamlReader(location).read(content)


class _YamlReader:
    def __init__(self, location: str) -> None:
        self._location = location
        self._yaml = YAML(typ="safe", pure=True)
        self._text = ""
        self._sizes: dict[int, int] = {}

    def read(self, content: bytes) -> YamlItem:
        try:
            self._text = decode_text(content)
            if (root := compose_document(self._text, self._yaml)) is None:
                return YamlItem(None, self._format_location(0))
            self._count_values(root, depth=0)
            return self._convert_node(root, root)
        except MarkedYAMLError as error:
            line_error = convert_syntax_error(error, self._text)
        except LineError as error:
            line_error = error
        except RecursionError:
            line_error = LineError(0, f"is nested more than {MAX_DEPTH} deep.")
        raise InputError(f"{self._format_location(line_error.line)}: {line_error}")

    def _format_location(self, line: int) -> str:
        prefix = self._location.removesuffix("{line}")
        return prefix if prefix == self._location else f"{prefix}{line + 1}"

    def _count_values(self, node: Node, depth: int) -> int:
        """Return the number of values in `node` with aliases expanded, without expanding them."""
        if depth > MAX_DEPTH:
            raise _create_node_error(
                node, f"is nested more than {MAX_DEPTH} deep, or contains itself."
            )
        if id(node) not in self._sizes:
            children = node.value if isinstance(node, SequenceNode) else []
            if isinstance(node, MappingNode):
                _check_keys(node)
                children = [value for _, value in node.value]
            self._sizes[id(node)] = 1 + sum(
                self._count_values(child, depth + 1) for child in children
            )
        if self._sizes[id(node)] > MAX_VALUES:
            raise _create_node_error(
                node, f"its aliases expand to more than {MAX_VALUES:,} values."
            )
        return self._sizes[id(node)]

    def _convert_node(self, node: Node, location_node: Node) -> YamlItem:
        if str(node.tag).startswith("!"):
            raise _create_node_error(
                node, f"the tag {node.tag} is not supported. Write the value itself."
            )
        value: Any
        if isinstance(node, MappingNode):
            self._yaml.constructor.flatten_mapping(node)  # resolves `<<: *anchor`
            value = {key.value: self._convert_node(child, key) for key, child in node.value}
        elif isinstance(node, SequenceNode):
            if len(node.value) > MAX_CELLS:
                raise _create_node_error(node, f"a list may hold at most {MAX_CELLS:,} values.")
            _check_commas(node)
            value = [self._convert_node(child, child) for child in node.value]
        else:
            assert isinstance(node, ScalarNode)
            value = self._convert_scalar(node)
        return YamlItem(value, self._format_location(location_node.start_mark.line))

    def _convert_scalar(self, node: ScalarNode) -> Any:
        if str(node.tag).rpartition(":")[2] in ("str", "timestamp", "value"):
            return read_string(node, self._text)  # a name may look like a date
        try:
            value = self._yaml.constructor.construct_object(node)
        except (ValueError, LookupError):
            raise _create_node_error(node, f'"{node.value[:80]}" is not a valid value.') from None
        if isinstance(value, int) and abs(value) >= 2**64:
            raise _create_node_error(node, "an integer must be less than 2^64.")
        return value


def _check_keys(node: MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if not isinstance(key.value, str):
            raise _create_node_error(key, "a key must be a string, not a list or a mapping.")
        if invisible := next((c for c in key.value if not c.isprintable()), None):
            raise _create_node_error(
                key, f"a key contains the invisible character U+{ord(invisible):04X}. Remove it."
            )
        if key.value in lines:
            first = lines[key.value]
            raise _create_node_error(
                key, f'duplicate key "{key.value}", first on line {first}. Keep one.'
            )
        lines[key.value] = key.start_mark.line + 1


def _check_commas(node: SequenceNode) -> None:
    """Reject a comma inside a number: YAML reads [1,024] as 1 and 24, and [0,001] as 0 and 1."""
    for left, right in pairwise(node.value):
        are_adjacent = right.start_mark.index == left.end_mark.index + 1
        are_integers = all(str(element.tag).endswith(":int") for element in (left, right))
        if are_adjacent and are_integers and re.fullmatch(r"0\d+", str(right.value)):
            text = f"{left.value},{right.value}"
            raise _create_node_error(left, f'"{text}" would be two numbers. Write 1024, or 0.001.')


def _create_node_error(node: Node, cause: str) -> LineError:
    return LineError(node.start_mark.line, cause)
