"""Data files in equivalent variants, and malformed ones with their expected error.

A case has files by name, and the matrix's `data` setting. A file's content may be a function, which
creates a directory, link or pipe at its path.
"""

import gzip
import io
import json
import os
import zipfile
from typing import Any, NamedTuple

import numpy as np

from tests.support.data_samples import WORDS, generate_chats


class DataCase(NamedTuple):
    files: dict[str, Any]
    data: Any


def create_file_case(name, content, **options):
    return DataCase({name: content}, {"name": name, **options})


def format_json_lines(records, **style):
    return "".join(json.dumps(r, **{"ensure_ascii": False} | style) + "\n" for r in records)


def serialize_array(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def compress_zip(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("data", content)
    return file.getvalue()


def serialize_llm_c(tokens, magic=20240520, dtype="<u2"):
    header = np.array([magic, 1, len(tokens), *[0] * 253], "<i4")
    return header.tobytes() + tokens.astype(dtype).tobytes()


def create_link_writer(target):
    return lambda path: path.symlink_to(target)


def map_messages(transform):
    return format_json_lines({"messages": list(map(transform, chat["messages"]))} for chat in CHATS)


TEXT, OTHER_TEXT, VALIDATION_TEXT = (
    "".join(f"{mark} {n}: naïve {WORDS[n % 10]}\n" for n in range(90)) for mark in "abc"
)
TEXTS = [{"text": f"{n} café/{WORDS[n % 10]} \N{ROCKET}"} for n in range(40)]
PAIRS = [{"prompt": f"{n} is", "completion": f" {WORDS[n % 10]}"} for n in range(40)]
SYSTEM = {"role": "system", "content": "go"}
CHATS = [{"messages": [SYSTEM, *chat["messages"][:2]]} for chat in generate_chats(40)]
TOKENS = np.random.RandomState(0).randint(300, size=4000).astype("<u2")
DIRECTORY = {"d/a.txt": TEXT, "d/sub/b.txt": OTHER_TEXT}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"
PARQUET = b"PAR1\x15\0\x15\xff" * 99
VALID_LINES = format_json_lines(TEXTS)

CLEAN = {
    "text": create_file_case("a.txt", TEXT),
    "texts": create_file_case("a.jsonl", VALID_LINES),
    "pairs": create_file_case("a.jsonl", format_json_lines(PAIRS)),
    "chats": create_file_case("a.jsonl", format_json_lines(CHATS)),
    "tokens": create_file_case("a.bin", TOKENS.tobytes()),
    "directory": DataCase(DIRECTORY, "d"),
    "splits": DataCase({"d/train.txt": TEXT, "d/val.txt": VALIDATION_TEXT}, "d"),
}


def create_splits_case(train, validation, **others):
    return DataCase({f"d/{train}": TEXT, f"d/{validation}": VALIDATION_TEXT, **others}, "d")


EQUIVALENT = {
    "text": {
        "CR line ends": create_file_case("a.txt", TEXT.replace("\n", "\r")),
        "mixed line ends": create_file_case("a.txt", TEXT.replace("\n", "\r\n", 40)),
        "from Notepad": create_file_case(
            "a.txt", "\ufeff\r\n" + TEXT.rstrip().replace("\n", "\r\n")
        ),
        "through a link": DataCase(
            {"store/blob": TEXT, "a.txt": create_link_writer("store/blob")}, "a.txt"
        ),
        "an awkward name": create_file_case("mes données [v2], 100%.TXT", TEXT),
        "no suffix": create_file_case("corpus", TEXT),
        "compressed": create_file_case("a.txt.gz", gzip.compress(TEXT.encode())),
    },
    "texts": {
        "CR line ends": create_file_case("a.jsonl", VALID_LINES.replace("\n", "\r")),
        "doubled CR": create_file_case("a.jsonl", VALID_LINES.replace("\n", "\r\r\n")),
        "as pandas escapes": create_file_case(
            "a.jsonl", format_json_lines(TEXTS, ensure_ascii=True).replace("/", "\\/")
        ),
        "indented lines": create_file_case("a.jsonl", "\t" + VALID_LINES.replace("\n", " \n  ")),
        "other columns": create_file_case(
            "a.jsonl", format_json_lines({"id": [1], "x": np.nan} | r for r in TEXTS)
        ),
        "empty columns": create_file_case(
            "a.jsonl", format_json_lines(r | {"prompt": None} for r in TEXTS)
        ),
        "empty texts among them": create_file_case("a.jsonl", '{"text": ""}\n' + VALID_LINES),
        "an array on one line": create_file_case("a.json", json.dumps(TEXTS)),
        "an array over lines": create_file_case("a.json", json.dumps(TEXTS, indent=2)),
        "a key in capitals": create_file_case("a.jsonl", VALID_LINES.replace('"text"', '"Text"')),
        "a suffix in capitals": create_file_case("a.NDJSON", VALID_LINES),
        "the long suffix": create_file_case("a.jsonlines", VALID_LINES),
        "Notepad's added suffix": create_file_case("a.jsonl.txt", VALID_LINES),
        "in shards": DataCase(
            {
                "d/0.jsonl": format_json_lines(TEXTS[:9]),
                "d/1.jsonl": format_json_lines(TEXTS[9:]),
                "d/2.jsonl": "",
            },
            "d",
        ),
    },
    "pairs": {
        "keys in another order": create_file_case(
            "a.jsonl", format_json_lines(PAIRS, sort_keys=True)
        ),
        "with their joined text": create_file_case(
            "a.jsonl", format_json_lines(r | {"text": r["prompt"] + r["completion"]} for r in PAIRS)
        ),
        "an unanswered prompt": create_file_case(
            "a.jsonl", format_json_lines([{"prompt": "a", "completion": ""}, *PAIRS])
        ),
    },
    "chats": {
        "roles in capitals": create_file_case(
            "a.jsonl", map_messages(lambda m: m | {"role": m["role"].upper()})
        ),
        "content in parts": create_file_case(
            "a.jsonl",
            map_messages(lambda m: m | {"content": [{"type": "text", "text": m["content"]}]}),
        ),
        "null fields": create_file_case(
            "a.jsonl", map_messages(lambda m: m | {"tool_calls": None, "weight": None})
        ),
        "messages in a string": create_file_case(
            "a.jsonl", format_json_lines({"messages": json.dumps(c["messages"])} for c in CHATS)
        ),
        "ShareGPT's form": create_file_case(
            "a.jsonl",
            map_messages(
                lambda m: {"from": m["role"].replace("assistant", "gpt"), "value": m["content"]}
            ).replace('"messages"', '"conversations"'),
        ),
        "weights of one": create_file_case("a.jsonl", map_messages(lambda m: m | {"weight": 1.0})),
        "as prompt and completion": create_file_case(
            "a.jsonl",
            format_json_lines(
                {"prompt": c["messages"][:2], "completion": c["messages"][2:]} for c in CHATS
            ),
        ),
        "a system column": create_file_case(
            "a.jsonl",
            format_json_lines({"system": "go", "messages": c["messages"][1:]} for c in CHATS),
        ),
        "the system message twice": create_file_case(
            "a.jsonl", format_json_lines(c | {"system": "go"} for c in CHATS)
        ),
        "with a prompt column": create_file_case(
            "a.jsonl", format_json_lines(c | {"prompt": "x"} for c in CHATS)
        ),
    },
    "tokens": {
        "64 bits": create_file_case("a.bin", TOKENS.astype("<i8").tobytes(), dtype="int64"),
        "llm.c with uint32": create_file_case("a.bin", serialize_llm_c(TOKENS, 20240801, "<u4")),
        "an array named .bin": create_file_case("a.bin", serialize_array(TOKENS)),
        "a big-endian array": create_file_case("a.npy", serialize_array(TOKENS.astype(">u4"))),
        "an array of one row": create_file_case("a.npy", serialize_array(TOKENS[None])),
        "with Megatron's index": DataCase(
            {"d/a.bin": TOKENS.tobytes(), "d/a.idx": b"MMIDIDX\0"}, "d"
        ),
    },
    "directory": {
        "from macOS": DataCase(
            DIRECTORY | {"d/.DS_Store": b"\0\1", "d/__MACOSX/._a.txt": b"\0\5", "d/Icon\r": ""}, "d"
        ),
        "from Windows": DataCase(
            DIRECTORY | {"d/Thumbs.db": b"\xd0\0", "d/desktop.ini": "[.ShellClassInfo]"}, "d"
        ),
        "editor backup files": DataCase(
            DIRECTORY
            | {"d/a.txt~": TEXT, "d/.#a.txt": create_link_writer("me.123"), "d/.a.txt.swp": "b0"},
            "d",
        ),
        "empty files and directories": DataCase(DIRECTORY | {"d/e.txt": "", "d/f": os.mkdir}, "d"),
        "a linked subdirectory": DataCase(
            {"d/a.txt": TEXT, "x/b.txt": OTHER_TEXT, "d/sub": create_link_writer("../x")}, "d"
        ),
        "a link to itself": DataCase(DIRECTORY | {"d/sub/again": create_link_writer("..")}, "d"),
        "a pipe in it": DataCase(DIRECTORY | {"d/pipe": os.mkfifo}, "d"),
        "results in it": DataCase(
            DIRECTORY | {"d/r/.nexus-bench": "", "d/r/report.md": VALIDATION_TEXT}, "d"
        ),
        "as a pattern that overlaps": DataCase(DIRECTORY, "./d/**"),
    },
    "splits": {
        "in capitals": create_splits_case("TRAIN.TXT", "Valid.txt"),
        "as subdirectories": create_splits_case("train/a.txt", "validation/a.txt"),
        "as WikiText names them": create_splits_case(
            "w.train.txt", "w.valid.txt", **{"d/w.test.txt": OTHER_TEXT}
        ),
        "with dev": create_splits_case("train.txt", "dev.txt", **{"d/test.txt": OTHER_TEXT}),
        "with eval": create_splits_case("training.txt", "eval.txt"),
        "with a README": create_splits_case(
            "train.txt", "test.txt", **{"d/README.txt": OTHER_TEXT}
        ),
    },
}


def create_bad_line_case(line, cause):
    return create_file_case(
        "a.jsonl", VALID_LINES + line + "\n" + VALID_LINES
    ), f"a.jsonl:41: .*{cause}"


def create_bad_message_case(cause, **message):
    return create_bad_line_case(json.dumps({"messages": [{"role": "assistant"} | message]}), cause)


def create_directory_case(files, cause):
    return DataCase(DIRECTORY | files, "d"), cause


def create_array_case(array, cause):
    return create_file_case("a.npy", serialize_array(array)), f"a.npy .*{cause}"


REJECTED = {
    "text of only line ends": (create_file_case("a.txt", "\ufeff" + "\r\n" * 999), "too short"),
    "text in UTF-16": (create_file_case("a.txt", TEXT.encode("utf-16")), "a.txt:1 is not UTF-8"),
    "text in Mac Roman": (
        create_file_case("a.txt", TEXT.encode("mac-roman")),
        "a.txt:1 is not UTF-8",
    ),
    "text cut in a character": (
        create_file_case("a.txt", TEXT.encode() + b"\xc3"),
        "a.txt:91 is not UTF-8",
    ),
    "text with zeros at its end": (
        create_file_case("a.txt", TEXT + "\0" * 99),
        "a.txt:91 is not UTF-8",
    ),
    "compressed text truncated": (
        create_file_case("a.txt.gz", gzip.compress(TEXT.encode())[:-20]),
        "a.txt.gz cannot be decompressed",
    ),
    "a Word file": (create_file_case("a.docx", compress_zip(TEXT)), "a.docx:1 is not UTF-8"),
    "damaged Parquet": (
        create_file_case("a.parquet", PARQUET),
        "a.parquet cannot be read as Parquet",
    ),
    "a pipe": (create_file_case("a.txt", os.mkfifo), "a.txt is a pipe or a device"),
    "a device": (DataCase({}, "/dev/zero"), "zero is a pipe or a device"),
    "a broken link": (
        create_file_case("a.txt", create_link_writer("gone")),
        "a.txt is a broken symbolic link",
    ),
    "a circular link": (
        create_file_case("a.txt", create_link_writer("a.txt")),
        "a.txt is a broken symbolic link",
    ),
    "a name in the wrong case": (DataCase({"a.txt": TEXT}, "A.TXT"), "there is no .*A.TXT"),
    "a Windows path": (DataCase(DIRECTORY, "d\\a.txt"), r"there is no .*d\\a.txt"),
    "a URL": (DataCase({}, "https://example.com/a.txt"), "there is no"),
    "a pattern that matches nothing": (DataCase(DIRECTORY, "d/*.md"), r"there is no .*\*.md"),
    "an overlong name": (DataCase({}, "a" * 300 + ".txt"), "name too long"),
    "an overlong validation": (
        create_file_case("a.txt", TEXT, validation="v" * 300),
        "name too long",
    ),
    "an empty validation": (
        DataCase({"a.txt": TEXT, "v.txt": ""}, {"name": "a.txt", "validation": "v.txt"}),
        "has no validation sequence",
    ),
    "a validation copy with a byte-order mark": (
        DataCase(
            {"a.txt": TEXT, "v.txt": "\ufeff" + TEXT}, {"name": "a.txt", "validation": "v.txt"}
        ),
        "is a copy",
    ),
    "validation_share in percent": (
        create_file_case("a.txt", TEXT, validation_share=10),
        "less than 1",
    ),
    "a missing tokenizer directory": (
        create_file_case("a.txt", TEXT, tokenizer="hf:./gone"),
        "there is no directory",
    ),
    "no lines": (create_file_case("a.jsonl", ""), "too short"),
    "one line": (create_file_case("a.jsonl", format_json_lines(TEXTS[:1])), "too short"),
    "one line many times": (
        create_file_case("a.jsonl", format_json_lines(TEXTS[:1] * 99)),
        "too short",
    ),
    "no answers": (
        create_file_case("a.jsonl", format_json_lines([{"messages": [SYSTEM]}] * 9)),
        "no scored tokens: 9",
    ),
    "prompts that fill the row": (
        create_file_case(
            "a.jsonl",
            format_json_lines({"prompt": f"{n:99}", "completion": "a"} for n in range(40)),
        ),
        "Truncated to seq_len",
    ),
    "lines in UTF-16": (
        create_file_case("a.jsonl", VALID_LINES.encode("utf-16")),
        "a.jsonl:1 is not UTF-8",
    ),
    "lines in Latin-1": (
        create_file_case("a.jsonl", VALID_LINES.encode("latin-1", "ignore")),
        "a.jsonl:1 is not UTF",
    ),
    "a pointer for lines": (create_file_case("a.jsonl", POINTER), "Git LFS"),
    "indented objects": (
        create_file_case("a.jsonl", format_json_lines(TEXTS, indent=2)),
        "a.jsonl:1: .*one complete object",
    ),
    "the last line truncated": (
        create_file_case("a.jsonl", VALID_LINES[:-9]),
        "a.jsonl:40: this is not JSON",
    ),
    "a Python dict": create_bad_line_case("{'text': 'a'}", "double quotes"),
    "Python's None": create_bad_line_case('{"text": "a", "id": None}', "not JSON"),
    "a comma after the line": create_bad_line_case('{"text": "a"},', "extra data"),
    "two objects on a line": create_bad_line_case('{"text": "a"}{"text": "b"}', "extra data"),
    "a comment": create_bad_line_case("# more", "not JSON"),
    "a raw tab": create_bad_line_case('{"text": "a\tb"}', "control character"),
    "a lone backslash": create_bad_line_case('{"text": "C:\\data"}', "escape"),
    "zeros after a crash": create_bad_line_case("\0" * 99, "not UTF-8"),
    "an object in a string": create_bad_line_case(json.dumps('{"text": "a"}'), "one object"),
    "a null line": create_bad_line_case("null", "one object"),
    "pandas' missing text": create_bad_line_case('{"text": NaN}', '"text" must be text'),
    "a null text": create_bad_line_case('{"text": null, "id": 3}', 'has "text": null, "id"'),
    "a null completion": create_bad_line_case(
        '{"prompt": "a", "completion": null}', '"completion": null'
    ),
    "a key twice": create_bad_line_case(
        '{"messages": [{"role": "user", "role": "tool"}]}', '"role" twice'
    ),
    "tokens for a text": create_bad_line_case('{"input_ids": [1, 2]}', 'has "input_ids"'),
    "a ShareGPT turn without a value": create_bad_line_case(
        '{"conversations": [{"from": "gpt"}]}', "message 1 must be an object"
    ),
    "prose for messages": create_bad_line_case('{"messages": "hello"}', "must be a list"),
    "messages as pairs": create_bad_line_case(
        '{"messages": [["user", "a"]]}', "message 1 must be an object"
    ),
    "a prompt of another kind": create_bad_line_case(
        '{"prompt": [], "completion": "a"}', "must both be"
    ),
    "an unknown role": create_bad_message_case('role "robot"', role="robot", content="a"),
    "no content": create_bad_message_case("must be text"),
    "a picture": create_bad_message_case(
        "must be text", content=[{"type": "image_url", "image_url": "x"}]
    ),
    "a weight in quotes": create_bad_message_case("0 or 1", content="a", weight="0"),
    "half a weight": create_bad_message_case("0 or 1", content="a", weight=0.5),
    "a tool without a template": create_bad_message_case("tool_calls", tool_calls=[{"id": "1"}]),
    "a template without a tokenizer": (
        DataCase(
            {"a.jsonl": VALID_LINES, "t.jinja": ""}, {"name": "a.jsonl", "chat_template": "t.jinja"}
        ),
        "needs a tokenizer",
    ),
    "no tokens": (create_file_case("a.bin", b""), "too short"),
    "a pointer for tokens": (create_file_case("a.bin", POINTER), "Git LFS"),
    "text for tokens": (create_file_case("a.bin", TEXT * 2), "appears to contain text.*uint8"),
    "torch.save's file": (
        create_file_case("a.bin", compress_zip(TOKENS.tobytes())),
        "is an archive",
    ),
    "tokens of 64 bits": (
        create_file_case("a.bin", TOKENS.astype("<i8").tobytes()),
        "wider than 16 bits",
    ),
    "a large vocabulary's tokens": (
        create_file_case("a.bin", (TOKENS.astype("<u4") + 2**18).tobytes()),
        "wider than 16 bits",
    ),
    "big-endian tokens": (
        create_file_case("a.bin", TOKENS.byteswap().tobytes()),
        "outside the vocabulary",
    ),
    "llm.c's file truncated": (
        create_file_case("a.bin", serialize_llm_c(TOKENS)[:-2000]),
        "4,000 tokens.* 3,000",
    ),
    "an unknown dtype": (
        create_file_case("a.bin", b"", dtype="float16"),
        'dtype "float16" is unknown',
    ),
    "an array truncated": (
        create_file_case("a.npy", serialize_array(TOKENS)[:-100]),
        "not a complete numeric NumPy array",
    ),
    "an array's header truncated": (
        create_file_case("a.npy", serialize_array(TOKENS)[:40]),
        "not a complete numeric NumPy array",
    ),
    "an array's header damaged": (
        create_file_case("a.npy", serialize_array(TOKENS).replace(b"}", b" ", 1)),
        "not a complete numeric NumPy array",
    ),
    "an archive truncated": (
        create_file_case("a.npy", compress_zip(serialize_array(TOKENS))[:99]),
        "not a complete numeric NumPy array",
    ),
    "an array of floats": create_array_case(TOKENS.astype(float), "one row of integers"),
    "an array of rows": create_array_case(TOKENS.reshape(-1, 8), "one row of integers"),
    "an array of lists": create_array_case(np.array([[1], [1, 2]], object), "numeric NumPy array"),
    "an array of labels": create_array_case(np.append(TOKENS, -100), "negative token -100"),
    "an empty array": (create_file_case("a.npy", serialize_array(TOKENS[:0])), "too short"),
    "an empty directory": (create_file_case("d", os.mkdir), "contains no text"),
    "only a README and pictures": (
        DataCase({"d/README.md": TEXT, "d/a.png": b"\x89PNG\0"}, "d"),
        "contains no text",
    ),
    "a data set in Parquet": (
        DataCase({"d/README.md": TEXT, "d/data/train-0.parquet": PARQUET}, "d"),
        "train-0.parquet",
    ),
    "one file still in an archive": create_directory_case(
        {"d/c.txt.zip": compress_zip("a")}, "c.txt.zip.* Extract"
    ),
    "one file in UTF-16": create_directory_case(
        {"d/c.txt": VALIDATION_TEXT.encode("utf-16")}, "c.txt:1 is not UTF-8"
    ),
    "one file in Latin-1": create_directory_case(
        {"d/c.txt": VALIDATION_TEXT.encode("latin-1")}, "c.txt:1 is not UTF-8"
    ),
    "one file not pulled": create_directory_case({"d/c.txt": POINTER}, "c.txt .*Git LFS"),
    "one broken link": create_directory_case(
        {"d/c.txt": create_link_writer("gone")}, "c.txt is a broken symbolic link"
    ),
    "text among lines": create_directory_case({"d/c.jsonl": VALID_LINES}, r"table \(c.jsonl\)"),
    "splits of two kinds": (
        DataCase({"d/train.txt": TEXT, "d/val.jsonl": VALID_LINES}, "d"),
        "`validation` is table",
    ),
    "an empty split": (
        DataCase({"d/train/a.txt": TEXT, "d/val": os.mkdir}, "d"),
        "contains no text",
    ),
}
