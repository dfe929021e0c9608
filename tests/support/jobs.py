"""Small jobs for tests, and functions that run them."""

from nexus_bench.harness.estimation.trace import estimate_job
from nexus_bench.harness.job import Job
from nexus_bench.harness.worker import measure_job
from nexus_bench.runner.provenance import get_corpus
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.sweeps import expand_setting
from nexus_bench.spec.yaml_parser import parse_yaml

SMALL_SETTINGS = {
    "model": "{name: gpt-tiny, layers: 2, width: 32}",
    "data": "{name: synthetic, validation_tokens: 256}",
    "batch_size": 6,
    "seq_len": 16,
    "steps": 6,
    "device": "cpu",
}
# Two embeddings, the last norm, and in each layer two norms, attention and a 96-wide SwiGLU.
SMALL_PARAMETER_COUNT = 2 * 256 * 32 + 32 + 2 * (2 * 32 + 4 * 32 * 32 + 3 * 32 * 96)


def create_small_job(probe, seed=0, **settings):
    """Return a job whose `settings`, written as in a matrix, override `SMALL_SETTINGS`."""
    values = {
        setting: expand_setting(setting, parse_yaml(str(text).encode(), "test"))[0].value
        for setting, text in (SMALL_SETTINGS | settings).items()
    }
    return Job(probe, Settings(**values).with_dependent_defaults(values), seed)


def measure_in_process(job):
    return measure_job(job, get_corpus(job.settings), lambda fraction: None)


def measure_on_ranks(ranks, job):
    if not job.settings.parallelism.get_recipe_arguments():
        return measure_in_process(job)
    return ranks.run(job.settings.ranks, measure_in_process, job)[0]


def estimate_in_process(job):
    return estimate_job(job, get_corpus(job.settings), lambda fraction: None)
