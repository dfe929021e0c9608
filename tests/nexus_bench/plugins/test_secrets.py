"""No secret reaches a stored file or the terminal."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_bench.redaction import anonymize_text, redact_secrets
from tests.support.cli import start_cli, write_matrix

SECRETS = ["s3cr3t/from+environment", "loaded-by-plugin-42", "url-pw-77", "option-key-1234"]
PLUGIN = """
    import os
    import torch

    os.environ["SERVICE_PASSWORD"] = "-".join(["loaded", "by", "plugin", "42"])
    call_count = 0

    def compute_loss(model, batch, url, api_key, fails):
        global call_count
        call_count += 1
        quoted = f"{os.environ['HUB_TOKEN']} {os.environ['SERVICE_PASSWORD']} {url}"
        print("connecting with", quoted, flush=True)
        if fails and call_count > 6:
            raise RuntimeError(f"401 for {quoted}")
        return torch.nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())
"""
MATRIX = """
    matrix:
      loss:
        name: plugin.py:compute_loss
        fails: {sweep: [false, true]}
        url: "https://ada:url-pw-77@example.invalid/x"
    measure: [convergence]
    seeds: 1
"""


def test_no_stored_file_contains_secret(project, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", SECRETS[0])
    project.write("plugin.py", PLUGIN)
    matrix = write_matrix(project.directory, MATRIX)
    command = start_cli(
        "run", matrix, "--out", project.output_directory, f"--set=loss.api_key={SECRETS[3]}"
    )
    texts = {"terminal": command.communicate()[0]}
    assert command.returncode == 3, texts["terminal"]
    for path in filter(lambda path: path.is_file(), project.output_directory.rglob("*")):
        texts[path.name] = path.read_text(errors="replace")
    assert "401 for [redacted] [redacted] https://[redacted]@example" in texts["results.csv"]
    assert any("connecting with [redacted]" in text for text in texts.values())
    assert [(name, s) for name, text in texts.items() for s in SECRETS if s in text] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgres://ada:p/a@ss@db:5432/x", "postgres://[redacted]@db:5432/x"),
        ("git+https://abcdef@host/r.git@main", "git+https://[redacted]@host/r.git@main"),
        ("https://h/f?X-Amz-Signature=0a1b&x=1", "https://h/f?X-Amz-Signature=[redacted]&x=1"),
        ("https://h/f?token=0a1b2c3d4e&x=1", "https://h/f?token=[redacted]&x=1"),
        ("{'Authorization': 'Bearer abc.def.ghi'}", "{'Authorization': 'Bearer [redacted]'}"),
        ('connect(password="hunter2hunter2")', 'connect(password="[redacted]")'),
        (f"invalid hf_{'aB3' * 12}.", "invalid [redacted]."),
    ],
)
def test_credentials_are_recognized_by_pattern(text, expected):
    assert redact_secrets(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        'eos_token="endoftext", validation_tokens=100000000, sort_key=length_in_bytes',
        'load(token=os.environ["HUB_TOKEN"])',
        "see https://pytorch.org:443/docs/x and write to a@b",
        "parallelism is disabled",
    ],
)
def test_ordinary_text_is_unchanged(monkeypatch, text):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "disabled")
    monkeypatch.setenv("USE_AUTH", "is")
    assert redact_secrets(text) == text


@given(st.text("abcXYZ019/+=\\'% ", min_size=8, max_size=40).map(lambda text: f"q{text}q"))
def test_environment_secret_is_redacted_however_it_is_quoted(secret):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", secret)
        assert "q" not in anonymize_text(f"{secret} {secret!r} {[secret]}")
