"""The TensorBoard export, as TensorBoard's own readers see it."""

from pathlib import Path

import pytest
from tensorboard.plugins.hparams.metadata import (
    SESSION_START_INFO_TAG,
    parse_session_start_info_plugin_data,
)

from nexus_bench.report.trackers.tensorboard import TensorBoardWriter
from tests.support.trackers import read_tensorboard_runs, write_in_process, write_results


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def test_reader_gets_settings_curves_metrics_and_labels(tmp_path):
    write_in_process(TensorBoardWriter, write_results(tmp_path))
    runs = read_tensorboard_runs(tmp_path / "tensorboard")
    assert len(runs) == 8
    (group,) = {Path(name).parent.as_posix() for name in runs}
    assert group.startswith("A-B-study-")
    (run,) = (run for name, run in runs.items() if "/fp8-seed-0-emulated-" in name)
    assert [point.step for point in run.Scalars("curves/val_loss")] == list(range(0, 101, 10))
    assert [point.value for point in run.Scalars("val_loss")] == [2.5]
    content = run.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
    hparams = parse_session_start_info_plugin_data(content).hparams
    assert (hparams["basis"].string_value, hparams["lr"].number_value) == ("emulated", 0.003)


def test_user_text_is_not_rendered_as_markup(tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html

    write_in_process(TensorBoardWriter, write_results(tmp_path))
    runs = read_tensorboard_runs(tmp_path / "tensorboard")
    run = next(run for name, run in runs.items() if "日本語" in name)
    html = markdown_to_safe_html(run.Tensors("run")[0].tensor_proto.string_val[0])
    assert "[link](x) **y**" in html
    assert "&lt;b&gt;*日本語*&lt;/b&gt;" in html
    assert "planted" not in html


def test_later_probes_update_a_run_and_a_repeat_writes_nothing(tmp_path):
    write_in_process(TensorBoardWriter, write_results(tmp_path, is_complete=False))
    name, live = min(read_tensorboard_runs(tmp_path / "tensorboard").items())
    write_in_process(TensorBoardWriter, write_results(tmp_path))
    files = list_files(tmp_path / "tensorboard")
    write_in_process(TensorBoardWriter, tmp_path)
    assert list_files(tmp_path / "tensorboard") == files
    assert len(read_tensorboard_runs(tmp_path / "tensorboard")) == 8
    for run in (live.Reload(), read_tensorboard_runs(tmp_path / "tensorboard")[name]):
        assert [len(run.Scalars(tag)) for tag in ("peak_bytes", "curves/val_loss")] == [1, 11]


@pytest.mark.parametrize("operation", ["rename", "replace", "stat"])
def test_interrupted_update_leaves_no_duplicate(tmp_path, monkeypatch, operation):
    def interrupt(path, *arguments, **options):
        if operation != "stat" or "tfevents" in path.name:
            raise KeyboardInterrupt
        return original(path, *arguments, **options)

    original = getattr(Path, operation)
    write_in_process(TensorBoardWriter, write_results(tmp_path, is_complete=False))
    write_results(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, operation, interrupt)
        with pytest.raises(KeyboardInterrupt):
            write_in_process(TensorBoardWriter, tmp_path)
    runs = read_tensorboard_runs(tmp_path / "tensorboard")
    assert len(min(runs.items())[1].Scalars("peak_bytes")) == 1
    write_in_process(TensorBoardWriter, tmp_path)
    assert sum(path.stat().st_size > 0 for path in list_files(tmp_path / "tensorboard")) == 8
