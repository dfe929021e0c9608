"""The default `seq_len` for fine-tuning: long enough that the examples are not truncated."""

from dataclasses import replace

from nexus_bench.runner.preparation import preload_model_modules
from nexus_bench.runner.processes.client import call_in_worker
from nexus_bench.spec.matrix import Matrix
from nexus_bench.spec.workload_key import WorkloadKey
from nexus_bench.techniques.data import FilesSpec

# The first is the usual default. Beyond the last, a default batch would not fit on common GPUs.
SEQ_LEN_CANDIDATES = (64, 128, 256, 512)


def fit_default_seq_len(matrix: Matrix) -> Matrix:
    """Return `matrix` with the shortest candidate `seq_len` that truncates the fewest tokens.

    Cells are compared with each other, so they all get the same value. It applies only if the
    matrix sets no `seq_len`, and every cell fine-tunes a pretrained model on data files.
    """
    all_settings = [cell.settings for cell in matrix.cells]
    if "seq_len" in matrix.explicit_keys or not all(
        settings.model.get_fine_tuning() and isinstance(settings.data, FilesSpec)
        for settings in all_settings
    ):
        return matrix
    totals = dict.fromkeys(SEQ_LEN_CANDIDATES, 0)
    for key in dict.fromkeys(map(WorkloadKey.from_settings, all_settings)):
        preload_model_modules(key)
        function = "nexus_bench.harness.preflight.sequence_length:count_truncated_tokens"
        counts = call_in_worker(function, key, tuple(totals))
        totals = {seq_len: totals[seq_len] + count for seq_len, count in counts.items()}
    if not totals:
        return matrix
    seq_len = min(totals, key=totals.__getitem__)
    cells = [replace(c, settings=c.settings.replace(seq_len=seq_len)) for c in matrix.cells]
    return replace(matrix, cells=cells)
