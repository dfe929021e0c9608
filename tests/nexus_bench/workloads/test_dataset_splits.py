"""Splits of saved datasets, of dataset repositories, and of the hub, served from a local copy."""

import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from nexus_bench.errors import InputError
from tests.nexus_bench.workloads.table_samples import read_splits, write_table
from tests.support.data_samples import generate_chats, load_settings

COMMIT = "c0ffee" + "0" * 34
CARD = """---
license: mit
configs:
- config_name: default
  data_files:
  - split: train
    path: data/train-*
  - split: test
    path: data/test-*
- config_name: 2024
  data_files:
  - {split: train_sft, path: [old/a.csv, old/**/b.csv]}
  - {split: train_gen, path: old/c.csv}
  - {split: test_gen, path: old/d.csv}
  - {split: test_sft, path: old/e.csv}
- config_name: nested
  data_dir: more
---
A dataset card.
"""
TRAIN_SHARDS = ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"]
TEST_SHARDS = ["data/test-00000-of-00001.parquet"]
OTHER_FILES = [*(f"old/{letter}.csv" for letter in "abcde"), "more/train.json", "more/dev.json"]


def write_files(directory, names):
    """Write tables whose only text is their own name."""
    for name in names:
        write_table(directory / name, [{"text": name}])


def read_texts(directory, data):
    return [split and [e.text for e in split] for split in read_splits(directory, data)]


@pytest.fixture
def repository(tmp_path):
    directory = tmp_path / "repository"
    write_files(directory, TRAIN_SHARDS + TEST_SHARDS + OTHER_FILES)
    (directory / "README.md").write_text(CARD)
    (directory / "load.py").write_text("raise SystemExit")
    return directory


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    """Serve `repository` on loopback as me/chats, and return the list of downloaded files."""
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            route, body = unquote(urlsplit(self.path).path), None
            if route.startswith("/api/datasets/me/chats/tree/"):
                paths = [path for path in repository.rglob("*") if path.is_file()]
                entries = [
                    {"type": "file", "path": str(p.relative_to(repository)), "oid": "0"}
                    | {"size": p.stat().st_size}
                    for p in paths
                ]
                body = json.dumps(entries).encode()
            elif route.startswith("/api/datasets/me/chats"):
                body = json.dumps({"id": "me/chats", "sha": COMMIT}).encode()
            elif name := route.partition(f"/me/chats/resolve/{COMMIT}/")[2]:
                body = (repository / name).read_bytes()
                downloads.extend([name] * (self.command == "GET"))
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        yield downloads
        huggingface_hub.close_session()
        server.shutdown()


@pytest.mark.parametrize("name", ["repository", "hf:me/chats"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [TRAIN_SHARDS, TEST_SHARDS]),
        ({"split": "test"}, [TEST_SHARDS, None]),
        ({"config": 2024, "split": "train_sft"}, [["old/a.csv", "old/b.csv"], ["old/e.csv"]]),
        (
            {"config": 2024, "split": "train_gen", "validation_split": "test_sft"},
            [["old/c.csv"], ["old/e.csv"]],
        ),
        ({"config": "nested"}, [["more/train.json"], ["more/dev.json"]]),
    ],
)
def test_card_decides_the_splits_and_the_downloads(tmp_path, hub, name, options, expected):
    assert read_texts(tmp_path, {"name": name, **options}) == expected
    used_files = ["README.md", *expected[0], *(expected[1] or [])]
    assert sorted(hub) == sorted(used_files if name.startswith("hf:") else [])


def test_hub_dataset_without_a_card_downloads_only_tables(tmp_path, repository, hub):
    (repository / "README.md").unlink()
    for name in ("old", "more"):
        shutil.rmtree(repository / name)
    assert read_texts(tmp_path, "hf:me/chats") == [TRAIN_SHARDS, TEST_SHARDS]
    assert sorted(hub) == TEST_SHARDS + TRAIN_SHARDS


def test_downloaded_dataset_is_read_offline(tmp_path, hub, monkeypatch):
    expected = read_texts(tmp_path, "hf:me/chats")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_texts(tmp_path, "hf:me/chats") == expected


def test_hub_errors_name_their_cause(tmp_path, repository, hub, monkeypatch):
    with pytest.raises(InputError, match=r"cannot be downloaded: .* Check the ID"):
        read_texts(tmp_path, "hf:me/other")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"GB free\. Set `config` or `split`"):
        read_texts(tmp_path, "hf:me/chats")
    assert hub == ["README.md"]


def test_hub_id_without_its_prefix_gets_a_hint(tmp_path):
    with pytest.raises(InputError, match="write hf:me/chats"):
        load_settings(tmp_path, data="me/chats")


@pytest.mark.parametrize(
    ("options", "card", "message"),
    [
        ({"config": "nestd"}, CARD, 'no config "nestd". Did you mean "nested"'),
        ({"config": 2024}, CARD, "Set `split` to one of: train_sft, train_gen, test_gen"),
        ({"split": "dev"}, CARD, 'no split "dev". Choose from: train, test'),
        ({"validation_split": "train"}, CARD, "`validation` matches the training data"),
        ({}, CARD.replace("default", "first"), "Set `config` to one of: first, 2024, nested"),
        ({}, CARD.replace("data/test", "data/gone"), r"lists data/gone-\*, which is missing"),
        ({}, CARD.replace("data/test", "../test"), "outside the dataset"),
        ({}, "---\nconfigs: [1]\n---\n", "`configs` in README.md cannot be read"),
        ({"revision": "main"}, CARD, "revision applies only to a dataset on the hub"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_config_or_split_lists_the_choices(tmp_path, repository, options, card, message):
    (repository / "README.md").write_text(card)
    with pytest.raises(InputError, match=message):
        read_texts(tmp_path, {"name": "repository", **options})


@pytest.mark.parametrize(
    ("train", "validation", "unused"),
    [
        (TRAIN_SHARDS, TEST_SHARDS, ["data/unlabeled-00000-of-00001.parquet"]),
        (TRAIN_SHARDS, None, []),
        (["train.jsonl.gz"], ["val.jsonl.gz"], ["test.jsonl.gz"]),
        (["train/a.csv", "train/b.parquet"], ["test/a.csv"], []),
        (["de/train.csv", "en/train.csv"], ["de/dev.csv", "en/dev.csv"], ["en/test.csv"]),
        (["de-00000-of-00001.jsonl", "en-00000-of-00001.jsonl"], None, []),
    ],
)
def test_file_names_decide_the_splits_without_a_card(tmp_path, train, validation, unused):
    write_files(tmp_path / "d", train + (validation or []) + unused)
    (tmp_path / "d/README.md").write_text("About the data.")
    assert read_texts(tmp_path, "d") == [train, validation]


def test_saved_dataset_equals_its_rows(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = generate_chats(12)
    write_table(tmp_path / "train.jsonl", rows[:9])
    write_table(tmp_path / "test.jsonl", rows[9:])
    expected = read_splits(tmp_path, {"name": "train.jsonl", "validation": "test.jsonl"})
    splits = {"train": rows[:9], "test": rows[9:]}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    saved.save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    # `map` writes cache files next to the shards.
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"length": 1})
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))

    assert read_splits(tmp_path, "saved") == expected
    assert read_splits(tmp_path, "saved/train") == [expected[0], None]
    assert read_splits(tmp_path, "saved/train/*") == [expected[0], None]
    assert read_splits(tmp_path, {"name": "train.jsonl", "validation": "saved"}) == expected
    (tmp_path / "saved/train/data-00001-of-00003.arrow").unlink()
    with pytest.raises(InputError, match=r"train/data-00001-of-00003\.arrow, which is missing"):
        read_splits(tmp_path, "saved")


def test_json_feature_of_datasets_is_decoded(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = generate_chats(3)
    rows[0]["messages"][0]["content"] = [{"type": "text", "text": "in parts"}]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    expected = read_splits(tmp_path, write_table(tmp_path / "a.jsonl", rows))
    assert read_splits(tmp_path, "saved") == read_splits(tmp_path, "a.parquet") == expected
