"""Removes secrets, absolute paths and the host name from text that is stored or shared."""

import os
import re
import socket
from typing import Any
from urllib.parse import quote

REDACTED = "[redacted]"
MIN_SECRET_LENGTH = 6  # a shorter value, such as `1` or `true`, is a flag and occurs in any text

_SECRET_VARIABLE = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|APIKEY|CREDENTIALS?|COOKIE|WEBHOOK"
    r"|(^|_)(KEY|PASS|PAT|AUTH|DSN))(_|$)",
    re.IGNORECASE,
)
# Stricter than the names of variables, because `pad_token` and `sort_key` are ordinary options.
_SECRET_OPTION = (
    r"(?i:secret|password|passwd|passphrase|credentials?|(?:api|access|private|secret)[_-]?key"
    r"|(?:(?<![\w-])|(?<=--)|(?:hf|hub|api|auth|access|github|security)[_-])token)"
)
# In each pattern, the first group stays and the rest of the match is the secret.
_SECRET_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"(://)(?:[^\s/:@]{0,256}:[^\s]{1,256}|[^\s/]{1,256})(?=@)",
        r"([?&](?i:key|sig|[\w-]{0,32}signature)=)[^\s&\"']+",
        r"(\bBearer |(?i:authorization)\W{1,4}(?:Basic|[Tt]oken) )[\w.~+/=-]{8,}",
        rf"({_SECRET_OPTION}[\"']? ?[=:] ?[\"']?)[\w.~+/=!@#$%^*-]{{8,}}+(?![\[(])",
        r"()\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|sk-[\w-]{30,})",
        r"()\bA[KS]IA[0-9A-Z]{16}\b",
    )
]
_ABSOLUTE_PATH = re.compile(r"""(?<=["'])/[^"'\n]*/|(?<![\w.:/])/(?:[^\s/]+/)+""")


def redact_secrets(text: str) -> str:
    """Replace the secrets in `text` with `[redacted]`.

    A secret is the value of an environment variable with a name such as `HF_TOKEN`, a credential
    in a URL or an Authorization header, the value in `password=...`, or a known kind of token.
    """
    if len(text) < MIN_SECRET_LENGTH:
        return text
    for secret in sorted(_list_environment_secrets(), key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    for pattern in _SECRET_PATTERNS:
        text = pattern.sub(rf"\1{REDACTED}", text)
    return text


def redact_option(name: Any, value: Any) -> Any:
    """Return `value`, or `[redacted]` if it is text and `name` is one such as `api_key`."""
    is_secret = isinstance(value, str) and re.search(f"{_SECRET_OPTION}$", str(name))
    return REDACTED if is_secret else value


def anonymize_text(text: str) -> str:
    """Redact the secrets and the host name in `text`, and keep only the end of each path."""
    text = redact_secrets(text)  # first, since a secret may contain what looks like a path
    host = re.escape(socket.gethostname())
    home = os.path.expanduser("~")  # noqa: PTH111, as Path.home() raises where there is none
    if home not in ("~", "/"):  # as a container may have it
        text = re.sub(re.escape(home) + r"\b", "/home/~", text)
    return re.sub(rf"\b{host}\b", "this machine", _ABSOLUTE_PATH.sub("", text))


def _list_environment_secrets() -> set[str]:
    """Return each secret in the forms that an error may quote: by line, escaped or URL-encoded."""
    return {
        form
        for name in filter(_SECRET_VARIABLE.search, os.environ)
        for line in map(str.strip, os.environ[name].splitlines())
        if len(line) >= MIN_SECRET_LENGTH
        for form in (line, repr(line)[1:-1], quote(line, safe="", errors="surrogateescape"))
    }
