"""Builds result directories with known contents, in the real storage formats."""

import hashlib
import itertools
import json
import random
from datetime import UTC, datetime, timedelta

from nexus_bench.analysis.study import load_study
from nexus_bench.records.io import MANIFEST, RECORDS
from nexus_bench.records.manifest import CellEntry, ClaimEntry, Manifest, SearchEntry
from nexus_bench.records.record import Record

STEPS = 100
TOKENS_PER_STEP = 512
LENGTHS = (35, 50, 70, 140)
MEMORY = {
    "param_bytes": 4_000_000,
    "grad_bytes": 4_000_000,
    "optimizer_bytes": 8_000_000,
    "activation_bytes": 6_000_000,
    "peak_bytes": 21_000_000,
}
PROVENANCE = {
    "versions": {"python": "3.11.7", "torch": "2.11.0"},
    "commit": "c0ffee" * 6,
    "source": "5ource",
    "data": "da7a",
    "hardware": "Test CPU",
    "cores": 2,
    "threads": 2,
    "machine": "first",
    "command": "nexus-bench run matrix.yaml",
}
NOT_RUN = object()  # in place of a value: the run is planned but has no record


class ResultBuilder:
    """Collects cells, searches and claims, and writes them as a result directory.

    In place of a loss or a step time, None is a diverged run and a string is the status of a failed
    run. By default, each machine has one invocation.
    """

    def __init__(self, path, *, seeds=(0, 1, 2), invocation_id=None, manifest=None, **provenance):
        self.path, self.seeds, self.invocation_id = path, list(seeds), invocation_id
        self.manifest, self.provenance = manifest or {}, PROVENANCE | provenance
        self.cells, self.searches, self.claims, self.records = [], [], [], []

    def add_cell(
        self,
        label,
        *,
        losses=(2.0, 2.02, 1.98),
        times=(0.1, 0.101, 0.099, 0.102, 0.098),
        memory=MEMORY,
        collectives=None,
        lengths=None,
        settings=None,
        emulated=False,
        contrastive=False,
        digests=None,
        **entry,
    ):
        """Add a cell with its records.

        `lengths` maps steps to the final loss, for each seed. `digests` is (validation, scorer).
        """
        entry = {
            "label": label,
            "settings": {
                "model": {"name": "gpt-tiny"},
                "optimizer": {"name": label, "lr": None},
                "precision": {"name": "fp8" if emulated else "fp32"},
                "task": "contrastive" if contrastive else "lm",
                "steps": STEPS,
                "device": "cpu",
                "timeout": 600,
            }
            | (settings or {}),
            "baseline": self.cells[0]["label"] if self.cells else label,
            "ranks": 1,
            "tokens_per_step": TOKENS_PER_STEP,
            "lr": 0.003,
        } | entry
        self.cells.append(entry)
        if entry.get("skipped") or "runs" in entry:
            return self
        shared = {"basis": "emulated", "code_path": {"precision": "emulated in fp32"}}
        shared = shared if emulated else {}
        runs = entry["runs"] = {}
        if memory is not None:
            counts = MEMORY | memory | {"method": "tensor tracker"}
            runs["memory"] = self._add_record(label, "memory", 0, counts, **shared)
        if collectives is not None:
            runs["communication"] = self._add_record(
                label, "communication", 0, _build_traffic(collectives), **shared
            )
        runs["throughput"] = self.add_timings(label, times, **shared)
        runs["convergence"] = {
            seed: self._add_training_run(label, seed, STEPS, loss, contrastive, digests, **shared)
            for seed, loss in zip(entry.get("seeds", self.seeds), losses, strict=False)
        }
        runs["lengths"] = {
            seed: {
                n: self._add_training_run(label, seed, n, loss, **shared)
                for n, loss in final_losses.items()
            }
            | {STEPS: runs["convergence"][seed]}
            for seed, final_losses in zip(self.seeds, lengths or (), strict=False)
        }
        return self

    def add_timings(self, label, times, **fields):
        """Add a timed run for each of `times` to the current invocation, and return the keys."""
        return [
            self._add_record(label, "throughput", index, _build_timing(step_s), **fields)
            for index, step_s in enumerate(times)
        ]

    def start_invocation(self, invocation_id, **provenance):
        """Attribute all later records to `invocation_id`."""
        self.invocation_id, self.provenance = invocation_id, self.provenance | provenance
        return self

    def add_search(self, cells, losses_by_lr, space=None):
        learning_rates = list(losses_by_lr)
        finished = [lr for lr in learning_rates if isinstance(losses_by_lr[lr], float)]
        best = min(finished, key=losses_by_lr.get, default=None)
        options = {path: values[0] for path, values in (space or {}).items()}
        trials = [
            {
                "values": {"optimizer.lr": lr} | options,
                "key": self._add_training_run(f"{cells[0]} at {lr}", 99, STEPS, loss),
            }
            for lr, loss in losses_by_lr.items()
        ]
        self.searches.append(
            SearchEntry(
                cells=cells,
                space=space or {},
                trials=trials,
                best=None if best is None else learning_rates.index(best),
                at_edge=best in (min(learning_rates), max(learning_rates)),
            )
        )
        return self

    def add_claim(
        self, metric, kind, claimed_values, *, id="claim", baseline_label=None, **criterion
    ):
        """Add a claim. `claimed_values` maps the label of each case's cell to its `figure`."""
        baseline = baseline_label or self.cells[0]["label"]
        cases = [{"cell": c, "baseline": baseline, "figure": f} for c, f in claimed_values.items()]
        self.claims.append(ClaimEntry(id=id, metric=metric, kind=kind, cases=cases, **criterion))
        return self

    def write(self):
        defaults = {"name": "A study", "command": self.provenance["command"], "measure": []}
        manifest = Manifest(
            **defaults | self.manifest,
            seeds=self.seeds,
            cells=[CellEntry(**entry) for entry in self.cells],
            searches=self.searches,
            claims=self.claims,
        )
        # The writes are not atomic, because a thousand fsync calls would dominate a test's time.
        (self.path / RECORDS).mkdir(parents=True, exist_ok=True)
        (self.path / MANIFEST).write_text(manifest.model_dump_json())
        for index, record in enumerate(self.records):
            (self.path / RECORDS / f"{index}.json").write_text(record.model_dump_json())
        return self.path

    def load_study(self):
        return load_study([self.write()])

    def _add_training_run(
        self, label, seed, steps, loss, contrastive=False, digests=None, **fields
    ):
        if isinstance(loss, str) or loss is NOT_RUN:
            return self._add_record(label, "convergence", (seed, steps), loss, **fields)
        curve = [
            {
                "step": step,
                "train_loss": None,
                "val_loss": (3.0 if loss is None else loss)
                + 3.5 * (1 - step / steps) / (1 + 12 * step / steps),
            }
            for step in range(0, (steps if loss is not None else steps // 2) + 1, steps // 10)
        ]
        if loss is None:
            fields |= {"status": "diverged", "reason": f"the loss was nan at step {steps // 2}"}
        result = {"val_loss": loss, "curve": curve}
        if digests:
            result["validation_digest"], result["scorer_digest"] = digests
        if contrastive and loss is not None:
            result["recall"] = 1 - loss
        return self._add_record(label, "convergence", (seed, steps), result, **fields)

    def _add_record(self, label, probe, run, result, **fields):
        key = hashlib.sha256(json.dumps([label, probe, run]).encode()).hexdigest()[:16]
        if result is NOT_RUN:
            return key
        outcome = {"parameters": 1_000_000, probe: result}
        if isinstance(result, str):
            outcome = {"status": result, "reason": f"planted {result}"}
        record = {
            "key": key,
            "probe": probe,
            "settings": {},
            "seed": run[0] if probe == "convergence" else 0,
            "sitting": self.invocation_id or self.provenance["machine"],
            "finished": datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=len(self.records)),
            "wall_s": 77.0,
            "provenance": self.provenance,
        }
        self.records.append(Record(**record | outcome | fields))
        return key


def build_contended_timing(step_s):
    """Return a timing, for use in place of a step time, of a round that waited for a CPU."""
    return _build_timing(step_s) | {"cpu_wait_fraction": 0.5}


def _build_timing(step_s):
    if not isinstance(step_s, float):
        return step_s
    return {"step_s": step_s, "samples_s": [step_s], "startup_s": 0.2, "warmup_s": 0.5}


def _build_traffic(collectives):
    """Build a communication result from (bytes, calls) for each collective."""
    total = sum(size for size, _ in collectives.values())
    by_collective = {
        name: {"bytes": size, "calls": calls} for name, (size, calls) in collectives.items()
    }
    return {"comm_bytes": total, "cross_node_bytes": 0, "by_collective": by_collective}


def build_full_study(path, cell_count):
    """Return a builder with every kind of report content, for a `cell_count` of 6 or more."""
    rng = random.Random(0)
    builder = ResultBuilder(path, manifest={"name": "Optimizers at three precisions"})
    optimizers = ["adamw", "lion", "muon", "soap", "sophia"]
    axes = itertools.product(range(100), optimizers, ["fp32", "bf16", "fp8"], ["single", "fsdp2"])
    if cell_count < 10:
        axes = itertools.product([0], optimizers, ["fp32", "fp8"], ["single"])
    for index, (variant, optimizer, precision, parallelism) in zip(
        range(cell_count), axes, strict=False
    ):
        decay = f" weight_decay={variant / 10}" if variant else ""
        label = f"{optimizer}{decay} · {precision} · {parallelism}"
        loss, step_s = rng.uniform(1.8, 2.3) if index else 2.0, rng.uniform(0.05, 0.2)
        losses = [loss * rng.gauss(1, 0.005) for _ in builder.seeds]
        memory = {name: round(size * rng.uniform(0.4, 1)) for name, size in MEMORY.items()}
        memory["peak_bytes"] = sum(memory.values()) - memory["peak_bytes"] - 1_000_000
        lengths = [{n: final * (STEPS / n) ** 0.15 for n in LENGTHS} for final in losses]
        communicates = parallelism == "fsdp2" or index == 2
        sizes = {name: (rng.randint(1, 4) << 20, 4) for name in ("all_gather", "reduce_scatter")}
        builder.add_cell(
            label,
            losses=[*losses[:2], None] if index == 5 else losses,
            times=[step_s * rng.gauss(1, 0.02) for _ in range(5)],
            memory=memory,
            collectives=sizes if communicates else {},
            lengths=lengths if index else None,  # the baseline only sets the target
            emulated=precision == "fp8",
            shares_processor=parallelism == "fsdp2",
        )
        if index % 2 == 0:
            best = 10 ** rng.uniform(-3.5, -1.5)
            learning_rates = [3e-4, 1e-3, 3e-3, 1e-2]
            trials = {lr: loss + 0.2 * abs(1 - (lr / best) ** 0.25) for lr in learning_rates}
            builder.add_search([label], trials | ({3e-2: None} if index == 2 else {}))
    labels = [entry["label"] for entry in builder.cells]
    builder.add_claim(
        "optimizer_bytes",
        "at_least",
        {labels[2]: 90},
        id="lion-state",
        documented="90% less optimizer state",
        unit="saving",
        tolerance=2,
        beside=["peak_bytes"],
    )
    builder.add_claim(
        "val_loss", "within", {labels[2]: 0}, id="quality", unit="overhead", tolerance=20
    )
    builder.add_claim("step_s", "at_most", {labels[4]: 1, labels[1]: 1}, id="fp8-overhead")
    return builder
