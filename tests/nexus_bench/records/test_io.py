"""Records in separate files and in one compressed file."""

import shutil
from itertools import chain

import pytest

from nexus_bench.errors import InputError
from nexus_bench.records.io import (
    COMPRESSED_RECORDS,
    lock_directory,
    read_records,
    write_compressed_records,
    write_record,
)
from tests.support.result_builder import ResultBuilder


@pytest.fixture
def compressed_records(tmp_path):
    """Compress the records of a result directory, and return them as they were before."""
    records = read_records(ResultBuilder(tmp_path).add_cell("a").add_cell("b").write())
    write_compressed_records(tmp_path, chain(*records.values()))
    shutil.rmtree(tmp_path / "records")
    return records


def test_compressed_records_round_trip_and_are_deterministic(tmp_path, compressed_records):
    assert len(compressed_records) > 2
    assert read_records(tmp_path) == compressed_records
    before = (tmp_path / COMPRESSED_RECORDS).read_bytes()
    with lock_directory(tmp_path):
        write_compressed_records(tmp_path, reversed(list(chain(*compressed_records.values()))))
    assert (tmp_path / COMPRESSED_RECORDS).read_bytes() == before


def test_record_in_both_forms_is_read_once(tmp_path, compressed_records):
    for record in chain(*compressed_records.values()):
        write_record(tmp_path, record)
    assert read_records(tmp_path) == compressed_records


@pytest.mark.parametrize("corrupt", [lambda xz: xz[:-40], lambda xz: b"version https://"])
def test_corrupt_compressed_file_is_rejected(tmp_path, compressed_records, corrupt):
    (tmp_path / COMPRESSED_RECORDS).write_bytes(
        corrupt((tmp_path / COMPRESSED_RECORDS).read_bytes())
    )
    with pytest.raises(InputError, match=f"{COMPRESSED_RECORDS}: is corrupt"):
        read_records(tmp_path)


def test_foreign_json_files_in_records_directory_are_rejected(tmp_path):
    (tmp_path / "records").mkdir()
    (tmp_path / "records/patients.json").write_text("{}")
    with (
        pytest.raises(InputError, match=r"patients.json: .* another --out"),
        lock_directory(tmp_path),
    ):
        pass
