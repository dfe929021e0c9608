"""The Ray executor: each run is a task on an existing cluster, with all its ranks on one node.

A task starts its run as the local executor does and returns the outcome, so no shared file system
is needed. A task is retried if its worker or node is lost. A sweep uses only nodes with identical
hardware and software. Even those differ in speed, so all timed runs use one of them.
"""

import contextlib
import logging
import os
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from rich.console import Console

from nexus_bench.errors import InputError, RunnerError
from nexus_bench.harness.input_tracking.journal import Access, append_to_journal, read_journal
from nexus_bench.harness.job import Job
from nexus_bench.records.record import Outcome
from nexus_bench.redaction import anonymize_text
from nexus_bench.runner.dependencies.runtime import fingerprint_accesses, localize_access
from nexus_bench.runner.executors import POLL_INTERVAL_S, FinishedRuns, JobFilter, PollCallback
from nexus_bench.runner.executors.file_staging import StagedFiles, deserialize_job, fingerprint_path
from nexus_bench.runner.executors.ray_address import get_reachable_address
from nexus_bench.runner.machine import Machine, detect_machine
from nexus_bench.runner.preparation import get_corpus, get_input_digests, require_same_inputs
from nexus_bench.runner.processes.active_run import ActiveRun, assign_local_ranks
from nexus_bench.runner.processes.client import get_fork_server
from nexus_bench.runner.processes.visible_gpus import VISIBILITY_VARIABLES
from nexus_bench.runner.resources import ResourceRequest, get_resource_request
from nexus_bench.spec.compatibility import resolve_device
from nexus_bench.spec.matrix import Matrix
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.workload_key import WorkloadKey
from nexus_bench.techniques.data import TorchSourceSpec
from nexus_bench.text import format_count
from nexus_bench.workloads.data.types import Corpus

NODE_QUERY_TIMEOUT_S = 120  # a node's first task waits for the upload, and may import torch
MAX_RETRIES = 3
_NODE_ID_LABEL = "ray.io/node-id"


@contextlib.contextmanager
def open_ray_executor(
    matrix: Matrix, input_paths: Iterable[Path], console: Console, *_: object
) -> Iterator["RayExecutor"]:
    """Connect to the cluster at RAY_ADDRESS, and check that it can run `matrix`."""
    if matrix.save_model:
        raise InputError(
            "save_model is incompatible with --executor ray, whose nodes share no disk with "
            "this machine. Use --set save_model=false, or another executor."
        )
    address = get_reachable_address()
    staged_files = StagedFiles([cell.settings for cell in matrix.cells], input_paths)
    # The nodes must run the code whose digest is in the records' keys.
    specs = filter(None, map(find_spec, ("nexus", "nexus_bench")))
    packages = [str(Path(str(spec.origin)).parent) for spec in specs]
    with tempfile.TemporaryDirectory() as staged:
        Path(staged, ".nexus-bench").touch()  # Ray rejects an empty directory
        staged_files.copy_to(Path(staged))
        try:
            ray.init(
                address,
                runtime_env={"working_dir": staged, "py_modules": packages},
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        except (ConnectionError, RuntimeError, RayError) as error:  # a wrong token or version
            raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
    try:
        executor = RayExecutor(staged_files)
        executor.require_capacity(matrix)
        executor.require_same_files()
        console.print(executor.summary)
        yield executor
    finally:
        ray.shutdown()


@dataclass(eq=False)
class _RayTask:
    job: Job
    resources: ResourceRequest
    fraction: float = 0.0
    log: str = ""
    elapsed_s: float = 0.0
    instance_id: str = ""
    submit_time: float = field(default_factory=time.monotonic)


class _NodeResult(NamedTuple):
    outcome: Outcome
    elapsed_s: float
    log: str
    accesses: dict[Access, str | None]  # with the digest of each target on the node
    staged_directory: Path


class RayExecutor:
    def __init__(self, staged_files: StagedFiles) -> None:
        self._staged_files = staged_files
        node_groups: dict[Machine, dict[str, str]] = defaultdict(dict)
        machines = _inspect_nodes()
        for node, machine in machines.items():
            node_groups[replace(machine, instance_id="")][node] = machine.instance_id
        node_type = max(
            node_groups, key=lambda k: (len(k.gpus), k.cores, len(node_groups[k]), k.processor)
        )
        self._instance_ids = node_groups[node_type]
        # Timed runs use the first node. Unlike Ray's IDs, this order survives a restart.
        self._node_ids = sorted(self._instance_ids, key=self._instance_ids.__getitem__)
        self.machine = replace(node_type, instance_id=self._instance_ids[self._node_ids[0]])
        self.summary = f"Running on {format_count(len(self._node_ids), 'node')}."
        if excluded_count := len(machines) - len(self._node_ids):
            self.summary += (
                f" Excluded {format_count(excluded_count, 'node')} with other hardware or software."
            )
        self._corpora: dict[str, Any] = {}

    def require_capacity(self, matrix: Matrix) -> None:
        """Raise InputError if a cell needs more GPUs or cores than one node has."""
        for cell in matrix.cells:
            settings = resolve_device(cell.settings, self.machine.gpus)
            on_cpu = settings.device == "cpu"
            noun, capacity = (
                ("CPU", self.machine.cores) if on_cpu else ("GPU", len(self.machine.gpus))
            )
            if settings.ranks > capacity and not (settings.estimate or cell.for_claim):
                raise InputError(
                    f'cell "{cell.label}" needs {format_count(settings.ranks, noun)} on one node, '
                    f"and the cluster's largest has {capacity}. To span nodes, use Slurm or "
                    "torchrun."
                )

    def require_same_files(self) -> None:
        """Raise InputError if a file that is not uploaded differs on a node."""
        for path, expected in self._staged_files.expected_fingerprints.items():
            references = [
                _fingerprint_on_node.options(label_selector={_NODE_ID_LABEL: n}).remote(path)
                for n in self._node_ids
            ]
            if mismatch_count := sum(actual != expected for actual in _get_results(references)):
                raise InputError(
                    f"{path} is missing on {format_count(mismatch_count, 'node')}, or differs from "
                    "the driver's. Copy it there, or name it by a relative path to upload it."
                )

    def run_jobs(
        self, jobs: Iterable[Job], should_run: JobFilter, on_poll: PollCallback
    ) -> FinishedRuns:
        queue = deque(_RayTask(job, get_resource_request(job, self.machine)) for job in jobs)
        running: dict[Any, _RayTask] = {}
        try:
            while queue or running:
                # Submit only what fits, so the order holds and a failure can cancel later jobs.
                while queue and self._has_capacity([queue[0], *running.values()]):
                    task = queue.popleft()
                    if should_run(task.job):
                        running[self._submit_task(task)] = task
                ended = ray.wait(list(running), timeout=POLL_INTERVAL_S)[0] if running else []
                if self._remove_lost_nodes():
                    # Their label selector names only the lost node, so Ray cannot retry them.
                    timed = [r for r, task in running.items() if task.job.needs_idle_device]
                    for reference in reversed(timed):
                        ray.cancel(reference, force=True)
                        queue.appendleft(running.pop(reference))
                    continue
                for reference in ended:
                    task = running.pop(reference)
                    outcome = self._receive_outcome(reference, task)
                    ran_alone = task.resources.gpus or task.resources.cores == self.machine.cores
                    if outcome.status == "oom" and not ran_alone:
                        queue.appendleft(_RayTask(task.job, ResourceRequest(self.machine.cores)))
                    else:
                        yield task, outcome
                on_poll(list(running.values()))
        finally:
            for reference in running:
                ray.cancel(reference, force=True)

    def _has_capacity(self, tasks: list[_RayTask]) -> bool:
        timed_tasks = [task for task in tasks if task.job.needs_idle_device]
        return self._fits_on_nodes(timed_tasks, 1) and self._fits_on_nodes(
            tasks, len(self._node_ids)
        )

    def _fits_on_nodes(self, tasks: list[_RayTask], node_count: int) -> bool:
        cores = sum(task.resources.cores for task in tasks) / node_count
        gpus = sum(task.resources.gpus for task in tasks) / node_count
        return cores <= self.machine.cores and gpus <= len(self.machine.gpus)

    def _submit_task(self, task: _RayTask) -> Any:
        settings, corpus = task.job.settings, None
        if _sends_corpus(settings):
            digest = get_corpus(settings).digest
            if digest not in self._corpora:
                self._corpora[digest] = [ray.put(get_corpus(settings))]
            corpus = self._corpora[digest]
        serialized_job = self._staged_files.serialize_job(
            replace(task.job, checkpoint_directory=None, input_journal=None)
        )
        nodes = self._node_ids
        if task.job.needs_idle_device:
            nodes, task.instance_id = nodes[:1], self._instance_ids[nodes[0]]
        return _run_on_node.options(
            num_cpus=task.resources.cores,
            num_gpus=task.resources.gpus,
            label_selector={_NODE_ID_LABEL: f"in({','.join(nodes)})"},
        ).remote(serialized_job, corpus, _get_input_digests(settings))

    def _receive_outcome(self, reference: Any, task: _RayTask) -> Outcome:
        try:
            result: _NodeResult = ray.get(reference)
        except RayError as error:
            task.elapsed_s = time.monotonic() - task.submit_time
            task.log = anonymize_text(str(error))
            reason = f"on its node: {anonymize_text(_get_last_line(error))}"
            return Outcome(status="failed", reason=reason[:300])
        task.elapsed_s, task.log = result.elapsed_s, result.log
        if task.job.input_journal:
            accesses = []
            for access, node_digest in result.accesses.items():
                target = self._staged_files.get_original_path(
                    access.target, result.staged_directory
                )
                accesses.append(localize_access(access._replace(target=target), node_digest))
            append_to_journal(task.job.input_journal, "node", accesses)
        return result.outcome

    def _remove_lost_nodes(self) -> bool:
        """Stop using the nodes that are lost, and return whether runs were timed on one of them."""
        live_nodes, timing_node = _list_live_nodes(), self._node_ids[0]
        self._node_ids = [node for node in self._node_ids if node in live_nodes]
        if not self._node_ids:
            raise RunnerError("the cluster has lost every node that the sweep ran on")
        return timing_node not in live_nodes


def _list_live_nodes() -> dict[str, dict[str, float]]:
    nodes = (node for node in ray.nodes() if node["Alive"])  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["Resources"] for node in nodes if node["Resources"].get("CPU")}


def _inspect_nodes() -> dict[str, Machine]:
    nodes = _list_live_nodes()
    if not nodes:
        raise InputError("the Ray cluster has no live node with a CPU.")
    references = [
        _inspect_node.options(label_selector={_NODE_ID_LABEL: node}).remote(
            resources["CPU"], resources.get("GPU", 0)
        )
        for node, resources in nodes.items()
    ]
    return dict(zip(nodes, _get_results(references), strict=True))


def _get_results(references: list[Any]) -> list[Any]:
    try:
        return list(ray.get(references, timeout=NODE_QUERY_TIMEOUT_S))
    except RayError as error:
        raise InputError(
            f"a node of the cluster cannot run the suite: {_get_last_line(error)}. "
            "Each needs nexus's dependencies, and the same Python."
        ) from None


def _sends_corpus(settings: Settings) -> bool:
    """Return whether the corpus is built in and in memory. A node's own copy could differ."""
    is_built_in = WorkloadKey.from_settings(settings).is_built_in
    return is_built_in and not isinstance(settings.data, TorchSourceSpec)


def _get_input_digests(settings: Settings) -> dict[str, str | None]:
    return {} if _sends_corpus(settings) else get_input_digests(settings)


def _get_last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1].rstrip(".")


@ray.remote(num_cpus=0, max_calls=1)
def _inspect_node(cores: float, gpus: float) -> Machine:
    for variable in VISIBILITY_VARIABLES:
        if os.environ.get(variable) == "":  # older Ray versions empty it for a task without GPUs
            del os.environ[variable]
    machine = detect_machine()
    node_gpus = tuple(replace(gpu, id="") for gpu in machine.gpus[: int(gpus)])
    return replace(machine, cores=max(1, int(cores)), gpus=node_gpus)


@ray.remote(num_cpus=0)
def _fingerprint_on_node(path: Path) -> str:
    return fingerprint_path(path)


# max_calls=0 reuses the worker between tasks, and with it the fork server that has imported torch.
@ray.remote(max_retries=MAX_RETRIES, max_calls=0)
def _run_on_node(
    serialized_job: bytes, corpus_references: list[Any] | None, expected: dict[str, str | None]
) -> _NodeResult:
    job = deserialize_job(serialized_job, Path.cwd())
    require_same_inputs(job.settings, expected)
    corpus = _fetch_corpus(corpus_references[0]) if corpus_references else get_corpus(job.settings)
    gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
    server = get_fork_server()
    with tempfile.TemporaryDirectory(dir=server.scratch_directory) as directory:
        journal = Path(directory, "inputs")
        journal.mkdir()
        job = replace(
            job,
            checkpoint_directory=Path(directory, "checkpoints"),
            input_journal=journal if job.settings.plugins else None,
        )
        run = ActiveRun(server, job, corpus, assign_local_ranks(job, gpus))
        outcome = run.wait_for_outcome()
        accesses = fingerprint_accesses(read_journal(journal))
    return _NodeResult(outcome, run.elapsed_s, run.log, accesses, Path.cwd())


@cache
def _fetch_corpus(reference: Any) -> Corpus:
    """Fetch a corpus once per worker, because the fork server retains every corpus object."""
    corpus: Corpus = ray.get(reference)
    return corpus
