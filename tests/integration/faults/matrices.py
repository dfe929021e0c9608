"""One matrix in equivalent YAML variants, and malformed ones with their expected error."""

import json
import re
import textwrap

from ruamel.yaml import YAML

CLEAN = """\
name: Café study
base:
  model: {name: gpt-tiny, layers: 1, width: 16}
  data:
    name: synthetic
    validation_tokens: 64
  steps: 4
  batch_size: 4
  seq_len: 8
  clip: 1.0
  compile: null
  device: cpu
matrix:
  optimizer:
    - {name: adamw, lr: 0.001}
    - name: lion
      lr: 0.0003
      betas: [0.9, 0.99]
  accumulation: [1, 2]
exclude:
  - {optimizer: lion, accumulation: 2}
baseline: {optimizer: adamw, accumulation: 1}
measure: [memory, convergence]
seeds: 1
tune: false
budget: null
gate: {loss: 0.02}
claims:
  - lion-state
  - base: {steps: 2}
    claims:
      - {id: short, metric: val_loss, kind: at_most, figure: 1.1, cell: {optimizer: lion}}
"""
TREE = YAML(typ="safe", pure=True).load(CLEAN)
SHORT = "{id: short, metric: val_loss, kind: at_most, figure: 1.1, cell: {optimizer: lion}}"
GROUP = CLEAN[CLEAN.index("  - base: {steps: 2}") :]


def edit_matrix(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new, 1)


EQUIVALENT = {
    "CR line ends": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 9),
    "doubled CR": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "Notepad's UTF-8": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell's UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n"),
    "trailing spaces": CLEAN.replace("\n", "  \n"),
    "trailing tabs": CLEAN.replace("\n", "\t\n"),
    "a tab before a comment": edit_matrix("steps: 4", "steps: 4\t# few"),
    "a tab after a colon": edit_matrix("steps: 4", "steps:\t4"),
    "a line of one tab": edit_matrix("matrix:", "\t\nmatrix:"),
    "all indented": textwrap.indent(CLEAN, "    "),
    "lists not indented": edit_matrix("  - {optimizer: lion, acc", "- {optimizer: lion, acc"),
    "a comment on each line": CLEAN.replace("\n", " # note: [x\n"),
    "an editor's schema line": "# yaml-language-server: $schema=schema.json\n" + CLEAN,
    "a version directive": "%YAML 1.2\n---\n" + CLEAN,
    "the older version": "%YAML 1.1\n---\n" + CLEAN,
    "an end mark": CLEAN + "...\n",
    "fenced by dashes": f"---\n{CLEAN}---\n",
    "JSON": json.dumps(TREE),
    "JSON with tabs": json.dumps(TREE, indent="\t", ensure_ascii=False),
    "JSON without spaces": json.dumps(TREE, separators=",:"),
    "sorted keys": json.dumps(dict(sorted(TREE.items())), indent=2),
    "quoted keys": re.sub(r"(\w+):", r'"\1":', CLEAN),
    "a space before colons": re.sub(r"(\w):", r"\1 :", CLEAN),
    "aligned values": re.sub(r": ", ":     ", CLEAN),
    "a trailing comma": edit_matrix("[1, 2]", "[1, 2,]"),
    "a list over lines": edit_matrix("[memory, convergence]", "[\n  memory,\n  convergence\n]"),
    "a folded name": edit_matrix("Café study", ">-\n  Café\n  study"),
    "an escaped name": edit_matrix("Café study", '"Caf\\u00e9 study"'),
    "an anchor": edit_matrix("steps: 4\n  batch_size: 4", "steps: &n 4\n  batch_size: *n"),
    "an anchor used again": edit_matrix("4\n  batch_size: 4", "&n 4\n  batch_size: &n 4"),
    "a merge that is overridden": edit_matrix("  steps: 4", "  <<: {steps: 9}\n  steps: 4"),
    "PyYAML's tuple": edit_matrix("[0.9, 0.99]", "!!python/tuple [0.9, 0.99]"),
    "a list without spaces": edit_matrix("[1, 2]", "[1,2]"),
    "standard tags": edit_matrix("clip: 1.0", "clip: !!float 1"),
    "a quoted integer": edit_matrix("steps: 4", "steps: '4'"),
    "an integer with a point": edit_matrix("steps: 4", "steps: 4.0"),
    "a leading zero": edit_matrix("seq_len: 8", "seq_len: 08"),
    "a plus sign": edit_matrix("steps: 4", "steps: +4"),
    "hexadecimal": edit_matrix("width: 16", "width: 0x10"),
    "no zero before the point": edit_matrix("0.001", ".001"),
    "a capital exponent": edit_matrix("0.0003", "3E-4"),
    "quoted betas": edit_matrix("[0.9, 0.99]", "['0.9', '0.99']"),
    "a tilde": edit_matrix("compile: null", "compile: ~"),
    "no value": edit_matrix("compile: null", "compile:"),
    "compile false": edit_matrix("compile: null", "compile: false"),
    "compile off": edit_matrix("compile: null", "compile: off"),
    "tune Off": edit_matrix("tune: false", "tune: Off"),
    "tune None": edit_matrix("tune: false", "tune: None"),
    "budget none": edit_matrix("budget: null", "budget: none"),
    "a capital device": edit_matrix("cpu", "CPU"),
    "a space in a name": edit_matrix("gpt-tiny", "GPT tiny"),
    "a padded name": edit_matrix("name: lion", "name: ' lion '"),
    "a list of seeds": edit_matrix("seeds: 1", "seeds: [0, 0]"),
    "measures in another order": edit_matrix("memory, convergence", "Convergence, memory, memory"),
    "a lone exclude": edit_matrix("exclude:\n  -", "exclude:"),
    "an exclude commented out": edit_matrix("exclude:\n", "exclude:\n  - # {optimizer: adamw}\n"),
    "an empty include": CLEAN + "include: {}\n",
    "a selector with a list": edit_matrix("lion, accumulation: 2", "[lion], accumulation: [2]"),
    "a selector by option": edit_matrix("{optimizer: lion, acc", "{optimizer: {lr: 3e-4}, acc"),
    "a default written out": edit_matrix("  steps: 4", "  steps: 4\n  precision: fp32"),
    "an axis of one value": edit_matrix("  accumulation: [", "  seq_len: [8]\n  accumulation: ["),
    "a group on one line": edit_matrix(GROUP, f"  - {{claims: [{SHORT}], base: {{steps: 2}}}}\n"),
    "a group of a lone claim": edit_matrix("    claims:\n      -", "    claims:"),
    "a group with an empty base": edit_matrix("- lion-state", "- {base: {}, claims: lion-state}"),
    "a group with no claim left": CLEAN + "  - base: {steps: 3}\n    claims:\n",
    "a group with a merged base": edit_matrix("{steps: 2}", "{<<: {steps: 3}, steps: 2}"),
    "a claim's id in capitals": edit_matrix("lion-state", "Lion_State"),
}

REJECTED = {
    "an empty file": ("", "m.yaml:1: the file is empty"),
    "only a byte-order mark": ("\ufeff", "the file is empty"),
    "Windows-1252": (("\n\n" + CLEAN).encode("cp1252"), "m.yaml:3: .*UTF-8"),
    "UTF-16 without its mark": (CLEAN.replace("é", "e").encode("utf-16-le"), "UTF-8"),
    "UTF-32": (CLEAN.encode("utf-32"), "UTF-8"),
    "zeros after a crash": (CLEAN + "\0" * 99, "m.yaml:33: .*UTF-8"),
    "a terminal's colours": (edit_matrix("seeds", "\x1b[1mseeds"), "m.yaml:24: .*#x001b"),
    "a zip archive": (b"PK\3\4\x14\0\x08\0\xff", "UTF-8"),
    "rich text": ("{\\rtf1\\ansi {\\fonttbl\\f0 Menlo;}\nname: x}", "not valid YAML"),
    "a web page": ("<!DOCTYPE html>\n<html></html>", "must be a mapping"),
    "TOML": ("[base]\nsteps = 4\n", "m.yaml:2: not valid YAML"),
    "a Markdown fence": (f"```yaml\n{CLEAN}```\n", "m.yaml:1: .*'`'"),
    "a merge conflict": (
        edit_matrix("seeds: 1", "<<<<<<< HEAD\nseeds: 1\n=======\nseeds: 2\n>>>>>>> main"),
        "m.yaml:25: not valid YAML.* line 24",
    ),
    "truncated": (CLEAN[:-20], "m.yaml:32: not valid YAML"),
    "pasted twice": (CLEAN * 2, 'm.yaml:33: duplicate key "name"'),
    "two documents": (f"{CLEAN}---\n{CLEAN}", "m.yaml:34: .*second document"),
    "a list of matrices": ("- name: a\n- name: b", "must be a mapping"),
    "an unknown version": ("%YAML 1.3\n---\n" + CLEAN, "m.yaml:1: .*version"),
    "tabs for indentation": (edit_matrix("  steps", "\tsteps"), "m.yaml:7: .*Indent with spaces"),
    "no-break spaces": (edit_matrix("  device", "\xa0\xa0device"), r"m.yaml:12: .*U\+00A0"),
    "a no-break space after a key": (
        edit_matrix("name: ", "name:\xa0"),
        "Line 1 has a no-break space",
    ),
    "a zero-width space": (edit_matrix("seeds", "seeds\u200b"), r"m.yaml:24: .*U\+200B"),
    "one space too many": (
        edit_matrix("  batch_size", "   batch_size"),
        "m.yaml:8: not valid YAML",
    ),
    "a lost indent": (edit_matrix("  device", "device"), 'm.yaml:12: "device" is a setting'),
    "a key under base": (edit_matrix("  steps: 4", "  seeds: 4"), "m.yaml:7: .*top level"),
    "no space after a colon": (edit_matrix("layers: 1", "layers:1"), 'Did you mean "layers"'),
    "an equals sign": (edit_matrix("layers: 1", "layers=1"), 'Did you mean "layers"'),
    "a colon in the name": (edit_matrix("Café study", "Study: two"), "m.yaml:1: not valid YAML"),
    "an open quote": (edit_matrix("Café", '"Café'), "quoted scalar from line 1"),
    "curly quotes": (edit_matrix("name: lion", "name: “lion”"), 'Did you mean "lion"'),
    "a Windows path in quotes": (
        edit_matrix("synthetic", '"C:\\Users\\a.txt"'),
        "m.yaml:5: .*escape",
    ),
    "an escape past Unicode": (
        edit_matrix("Café study", '"\\U00110000"'),
        "m.yaml:1: not valid YAML",
    ),
    "a pattern without quotes": (edit_matrix("synthetic", "*.txt"), "m.yaml:5: .*alias"),
    "another tool's tag": (
        edit_matrix("seeds: 1", "seeds: !include s.yaml"),
        "m.yaml:24: .*!include",
    ),
    "a tag on a list": (edit_matrix("[1, 2]", "!range [1, 2]"), "m.yaml:19: .*!range"),
    "a template placeholder": (
        edit_matrix("steps: 4", "steps: {{ steps }}"),
        "m.yaml:7: a key must be",
    ),
    "a shell variable": (edit_matrix("steps: 4", "steps: ${n}"), r'cannot be "\${n}"'),
    "a merge of a number": (edit_matrix("  steps: 4", "  <<: 4"), "m.yaml:7: .*merging"),
    "names without brackets": (
        edit_matrix("[memory, convergence]", "memory, convergence"),
        "brackets",
    ),
    "numbers without brackets": (edit_matrix("[1, 2]", "1, 2"), "m.yaml:19: .*brackets"),
    "numbers without commas": (edit_matrix("[1, 2]", "[1 2]"), 'cannot be "1 2"'),
    "a list in a list": (
        edit_matrix("[1, 2]", "[[1, 2]]"),
        "m.yaml:19: accumulation takes one value",
    ),
    "a tuple": (edit_matrix("[0.9, 0.99]", "(0.9, 0.99)"), r"m.yaml:18: .*\[0.9, 0.95\]"),
    "a decimal comma": (edit_matrix("0.0003", "0,0003"), 'm.yaml:17: lr .* cannot be "0,0003"'),
    "a decimal comma in braces": (edit_matrix("0.001", "0,001"), 'm.yaml:15: .*no option "001"'),
    "a thousands comma": (edit_matrix("steps: 4", "steps: 4,000"), 'cannot be "4,000"'),
    "a thousands comma in a list": (edit_matrix("[1, 2]", "[1, 1,024]"), 'm.yaml:19: "1,024"'),
    "a decimal comma in a sweep": (edit_matrix("0.0003", "{sweep: [0,001]}"), 'm.yaml:17: "0,001"'),
    "two files joined": (CLEAN + "\ufeffrounds: 1\n", r"m.yaml:33: .*U\+FEFF"),
    "a suffix": (edit_matrix("steps: 4", "steps: 4k"), 'cannot be "4k"'),
    "arithmetic": (edit_matrix("seq_len: 8", "seq_len: 2**3"), r'cannot be "2\*\*3"'),
    "a typeset minus": (edit_matrix("0.0003", "3e\N{MINUS SIGN}4"), "m.yaml:17: .*number"),
    "a percentage": (edit_matrix("0.02", "2%"), 'loss in gate cannot be "2%"'),
    "a time with a unit": (edit_matrix("clip: 1.0", "timeout: 10m"), 'cannot be "10m"'),
    "a budget without a unit": (edit_matrix("budget: null", "budget: 80"), "give a unit"),
    "an infinite budget": (edit_matrix("budget: null", "budget: .inf"), "m.yaml:26: budget"),
    "a range of seeds": (edit_matrix("seeds: 1", "seeds: 0-4"), 'm.yaml:24: seeds .*"0-4"'),
    "no seeds": (edit_matrix("seeds: 1", "seeds: []"), "m.yaml:24: seeds"),
    "too many seeds": (
        edit_matrix("seeds: 1", f"seeds: {list(range(1001))}"),
        "seeds .*at most 1000",
    ),
    "no steps": (edit_matrix("steps: 4", "steps: 0"), "greater than 0"),
    "huge steps": (edit_matrix("steps: 4", "steps: 1" + "0" * 400), "m.yaml:7: .*less than"),
    "a huge batch_size": (
        edit_matrix("batch_size: 4", "batch_size: 1e12"),
        "m.yaml:8: .*less than",
    ),
    "huge threads": (edit_matrix("clip: 1.0", "threads: 1000000"), "m.yaml:10: .*less than"),
    "a huge width": (edit_matrix("width: 16", "width: 4" + "0" * 400), "m.yaml:3: .*less than"),
    "checkpointing as a flag": (
        edit_matrix("clip: 1.0", "checkpointing: true"),
        "Choose from: none, all",
    ),
    "a number for a precision": (edit_matrix("clip: 1.0", "precision: 16"), "Choose from: fp32"),
    "a device's number": (edit_matrix("cpu", "cuda:0"), 'Did you mean "cuda"'),
    "an odd number of bits": (edit_matrix("clip: 1.0", "state_bits: 16"), "32 or 8"),
    "a sweep with a typo": (edit_matrix("0.0003", "{swep: [1, 2]}"), "m.yaml:17: lr "),
    "a list for an option": (edit_matrix("0.0003", "[0.1, 0.2]"), "m.yaml:17: .*sweep"),
    "a path in tune's space": (
        edit_matrix(
            "tune: false", "tune: {space: {optimizer.betas.2: [0.8]}}\ninclude: {optimizer: muon}"
        ),
        "optimizer.betas.2",
    ),
    "a list for tune's space": (
        edit_matrix("tune: false", "tune: {space: [eps]}"),
        "m.yaml:25: space",
    ),
    "a word for a baseline": (
        edit_matrix("{optimizer: adamw, accumulation: 1}", "adamw"),
        "m.yaml:22: baseline must be a mapping",
    ),
    "a group without claims": (edit_matrix(GROUP, "  - base: {steps: 2}\n"), "needs both"),
    "a group without a base": (
        edit_matrix("- base: {steps: 2}\n    claims", "- claims"),
        "needs both",
    ),
    "a group split in two": (edit_matrix("    claims:", "  - claims:"), "m.yaml:30: .*needs both"),
    "a group with seeds": (
        edit_matrix("    claims:", "    seeds: 2\n    claims:"),
        'no key "seeds"',
    ),
    "a typo in a group's key": (edit_matrix("- base", "- bsae"), 'Did you mean "base"'),
    "a typo in a group's base": (edit_matrix("{steps: 2}", "{stps: 2}"), "m.yaml:30: .*steps"),
    "a bad value in a group": (edit_matrix("{steps: 2}", "{steps: -2}"), "m.yaml:30: steps"),
    "an axis in a group": (edit_matrix("{steps: 2}", "{steps: [2, 3]}"), "m.yaml:30: .*one value"),
    "a sweep in a group": (
        edit_matrix("{steps: 2}", "{optimizer: {lr: {sweep: [1, 2]}}}"),
        "m.yaml:30: .*sweep",
    ),
    "a list for a group's base": (
        edit_matrix("{steps: 2}", "[{steps: 2}]"),
        "m.yaml:30: .*not a list",
    ),
    "a missing file in a group": (
        edit_matrix("{steps: 2}", "{data: b.txt}"),
        "m.yaml:30: .*there is no",
    ),
    "a group in a group": (
        edit_matrix(SHORT, "{base: {}, claims: []}"),
        'm.yaml:32: .*no key "base"',
    ),
    "a claim in two groups": (edit_matrix(SHORT, "lion-state"), "m.yaml:32: .*listed twice"),
    "an unknown claim in a group": (edit_matrix(SHORT, "lion-stat"), "m.yaml:32: .*lion-state"),
    "an empty entry in a group": (edit_matrix(SHORT, ""), "claim must be a name, not nothing"),
    "a group that is its cell": (
        edit_matrix("{steps: 2}", "{optimizer: lion}"),
        "cell with itself",
    ),
    "a claim without a figure": (edit_matrix("figure: 1.1, ", ""), "needs a `figure`"),
    "a huge claim length": (edit_matrix("figure: 1.1", "figure: 1, length: 1e308"), "length"),
}
