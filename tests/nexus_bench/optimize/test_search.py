"""The recipe search, on an executor whose results come from formulas with known optima."""

import itertools
import json
import re
import statistics
from dataclasses import replace
from types import SimpleNamespace

import pytest

from nexus_bench import load_results
from nexus_bench.analysis.study import load_study
from nexus_bench.errors import InputError, RunnerError
from nexus_bench.optimize.search import optimize_recipe
from nexus_bench.records.io import read_manifest
from nexus_bench.records.record import Convergence, Outcome
from nexus_bench.report.sections.recommendation import build_recommendation_findings
from nexus_bench.runner.jobs import resolve_job_settings
from nexus_bench.runner.store import RecordStore
from nexus_bench.spec.gpus import Gpu
from nexus_bench.spec.matrix import TUNING_SEED, create_matrix, load_matrix
from tests.support.formula_executor import (
    CHECKPOINTING,
    MB,
    OPTIMIZERS,
    FormulaExecutor,
    compute_loss,
    compute_peak,
    compute_step_seconds,
)

WORKLOAD = ["data=synthetic", "steps=200", "batch_size=16", "rounds=2"]
FEW_OPTIMIZERS = "optimizer=[adamw, muon]"


@pytest.fixture
def executor(monkeypatch):
    executor = FormulaExecutor()
    clock = SimpleNamespace(monotonic=lambda: executor.now_s)
    for target, value in {
        "optimize.search.open_executor": executor.open,
        "optimize.search.write_report": lambda *_: None,
        "optimize.search.time": clock,
        "optimize.search.get_fork_server": lambda: SimpleNamespace(close=lambda: None),
        "optimize.outputs.call_in_worker": lambda *_: "",
        "runner.sweep.time": clock,
        "records.io.os.fsync": lambda _: None,
    }.items():
        monkeypatch.setattr(f"nexus_bench.{target}", value)
    return executor


@pytest.fixture
def optimize(executor, tmp_path):
    def run_search(*overrides, matrix=None, budget="100MB", **options):
        return optimize_recipe(
            matrix,
            overrides=[*WORKLOAD, *overrides],
            budget=budget,
            output_directory=tmp_path / "out",
            **options,
        )

    return run_search


def load_winner(tmp_path):
    return load_matrix(tmp_path / "out/best.yaml").cells[-1].settings


def get_report_finding(tmp_path):
    return build_recommendation_findings(load_study([tmp_path / "out"]))[0]


def list_grid(*overrides):
    axes = [f"optimizer={list(OPTIMIZERS)}", f"checkpointing={list(CHECKPOINTING)}"]
    axes += ["accumulation=[1, 2, 4, 8, 16]", "state_bits=[32, 8]"]
    return [cell.settings for cell in create_matrix([*WORKLOAD, *axes, *overrides], "grid").cells]


def compute_time_to_target(settings):
    return compute_step_seconds(settings) / OPTIMIZERS[settings.optimizer.name][2]


@pytest.mark.slow
def test_confirmation_runs_are_exported(optimize, tmp_path):
    optimize(FEW_OPTIMIZERS, "seeds=2", "export=tensorboard")
    cells = load_study([tmp_path / "out"]).cells
    assert len(list(tmp_path.glob("out/tensorboard/*/*/*tfevents*"))) == 2 * len(cells) > 2


@pytest.mark.parametrize("budget_mb", [pytest.param(45, marks=pytest.mark.slow), 100])
def test_winner_is_close_to_the_exhaustive_optimum(optimize, executor, tmp_path, budget_mb):
    answer = optimize(budget=budget_mb * MB)
    winner = load_winner(tmp_path)
    fitting = [settings for settings in list_grid() if compute_peak(settings) <= budget_mb * MB]
    assert compute_time_to_target(winner) <= 1.05 * min(map(compute_time_to_target, fitting))
    assert winner.schedule.name == "wsd"
    assert answer.peak_bytes == compute_peak(winner) <= budget_mb * MB
    assert winner.with_steps(answer.steps).to_dict() == answer.settings
    baseline = load_matrix(tmp_path / "out/best.yaml").cells[0].settings
    expected = compute_time_to_target(winner) / 1.2 / compute_time_to_target(baseline)
    assert (baseline.optimizer.name, answer.ratio) == ("adamw", pytest.approx(expected, rel=0.1))
    assert answer.low <= answer.ratio <= answer.high < 1
    trained = [job for job in executor.jobs if job.probe == "convergence"]
    assert max(compute_peak(job.settings) for job in trained) <= budget_mb * MB
    assert {(job.trial, job.seed) for job in trained} == {
        (True, TUNING_SEED),
        *((False, seed) for seed in range(3)),
    }
    assert {job.settings.batch_size for job in trained} == {16}
    assert {job.settings.precision.name for job in executor.jobs} == {"fp32"}


@pytest.mark.parametrize("objective", ["throughput", "memory"])
def test_cheaper_recipe_with_worse_loss_is_rejected(optimize, tmp_path, objective):
    answer = optimize("optimizer=[adamw, lion]", objective=objective, budget="50MB")
    winner = load_winner(tmp_path)
    assert winner.optimizer.name == "adamw"
    grid = [s for s in list_grid("optimizer=adamw") if compute_peak(s) <= 50 * MB]
    if objective == "memory":
        assert answer.peak_bytes == min(map(compute_peak, grid))
        assert set(load_results(tmp_path / "out").trials.dropna(subset="peak_bytes").status) == {
            "ok"
        }
    else:
        assert compute_step_seconds(winner) <= 1.03 * min(map(compute_step_seconds, grid))
    assert (answer.ratio > 1) == (objective == "throughput")


def test_loss_objective_ignores_step_time(optimize):
    answer = optimize("optimizer=[muon, soap, adamw]", "tune=off", objective="loss")
    assert (answer.settings["optimizer"]["name"], answer.baseline[:5]) == ("soap", "adamw")


def test_named_settings_stay_fixed_and_exclude_applies(optimize, executor, tmp_path):
    (tmp_path / "m.yaml").write_text(
        "base: {schedule: {name: cosine, warmup: 0.2}, state_bits: 32}\n"
        "matrix: {optimizer: [adamw, {name: muon, lr: 0.015}], checkpointing: [none, all]}\n"
        "exclude: {optimizer: muon, checkpointing: all}\n"
    )
    optimize(matrix=str(tmp_path / "m.yaml"))
    recipes = [job.settings for job in executor.jobs]
    assert {(s.schedule.name, s.schedule.warmup, s.state_bits) for s in recipes} == {
        ("cosine", 0.2, 32)
    }
    assert {(s.optimizer.name, s.checkpointing.name) for s in recipes} == {
        *itertools.product(["adamw"], ["none", "all"]),
        ("muon", "none"),
    }
    assert {s.optimizer.lr for s in recipes if s.optimizer.name == "muon"} == {0.015}


@pytest.mark.parametrize(("steps", "expected"), [(200, None), (2000, "default")])
def test_compile_time_counts_against_the_run(optimize, steps, expected):
    answer = optimize("optimizer=adamw", "tune=off", f"steps={steps}", objective="throughput")
    assert answer.settings["compile"] == expected


@pytest.mark.parametrize("gpu_count", [1, 4])
def test_gpu_search_uses_what_the_gpus_offer(optimize, executor, gpu_count):
    gpus = tuple(Gpu("H100", (9, 0), str(index), 1000 * MB) for index in range(gpu_count))
    executor.machine = replace(executor.machine, gpus=gpus, cores=8)
    answer = optimize(FEW_OPTIMIZERS, "steps=20000", "tune=off", budget=None)
    settings = answer.settings
    assert answer.budget == 850 * MB
    assert "bf16" in answer.baseline
    assert (settings["precision"]["name"], settings["compile"]) == ("fp8", "default")
    assert settings["parallelism"]["ranks"] == gpu_count
    assert settings.get("cuda_graph", False) == (gpu_count == 1)


def test_measurement_overrules_a_low_estimate(optimize, executor):
    def halve_estimate(job, outcome):
        if not job.settings.estimate:
            return outcome
        memory = outcome.memory.model_copy(update={"peak_bytes": outcome.memory.peak_bytes // 2})
        return outcome.model_copy(update={"memory": memory})

    executor.edit = halve_estimate
    answer = optimize(FEW_OPTIMIZERS, "tune=off")
    assert answer.is_confirmed
    assert answer.peak_bytes <= 100 * MB


def test_untraceable_model_is_fitted_by_measurement(optimize, executor):
    def edit(job, outcome):
        if job.settings.estimate:
            return Outcome(status="skipped", reason="cannot be estimated")
        return Outcome(status="oom") if compute_peak(job.settings) > 110 * MB else outcome

    executor.edit = edit
    answer = optimize(FEW_OPTIMIZERS, "tune=off")
    assert (answer.settings["optimizer"]["name"], answer.peak_bytes <= 100 * MB) == ("muon", True)


@pytest.mark.parametrize("only_in_confirmation", [False, True])
def test_failing_optimizer_is_not_recommended(optimize, executor, only_in_confirmation):
    def fail_muon(job, outcome):
        fails = job.settings.optimizer.name == "muon" and job.probe == "convergence"
        return Outcome(status="failed") if fails and job.trial != only_in_confirmation else outcome

    executor.edit = fail_muon
    answer = optimize(FEW_OPTIMIZERS, "tune=off")
    assert (answer.settings["optimizer"]["name"], answer.is_confirmed) == ("adamw", True)


def test_finalist_without_a_measured_peak_is_not_recommended(optimize, executor):
    def fail_memory_probe(job, outcome):
        is_probe = job.probe == "memory" and not job.settings.estimate
        fails = is_probe and job.settings.optimizer.name == "muon"
        return Outcome(status="failed") if fails else outcome

    executor.edit = fail_memory_probe
    answer = optimize(FEW_OPTIMIZERS, "tune=off", budget="1GB")
    assert (answer.settings["optimizer"]["name"], answer.is_confirmed) == ("adamw", True)


def test_later_finalist_is_interleaved_with_the_baseline(optimize, executor):
    def fail_muon(job, outcome):
        fails = job.settings.optimizer.name == "muon" and job.probe == "convergence"
        return Outcome(status="failed") if fails and not job.trial else outcome

    executor.edit = fail_muon
    answer = optimize("optimizer=[adamw, muon, soap]", "tune=off", "schedule=cosine", budget="1GB")
    timed = [job for job in executor.jobs if job.probe == "throughput" and not job.trial]
    assert [job.settings.optimizer.name for job in timed] == [
        *["adamw", "muon"] * 2,
        *["adamw", "soap"] * 2,
    ]
    assert answer.settings["optimizer"]["name"] == "soap"


def test_interrupted_refinement_keeps_the_confirmed_winner(optimize, executor):
    def interrupt(job, outcome):
        if job.probe == "convergence" and not job.trial and job.settings.steps < 100:
            raise KeyboardInterrupt
        return outcome

    executor.edit = interrupt
    answer = optimize(FEW_OPTIMIZERS, "tune=off")
    assert (answer.stopped_by, answer.settings["optimizer"]["name"]) == ("interrupt", "muon")
    assert (answer.steps, answer.low) == (100, 0)  # only an upper bound
    assert answer.high < 1


@pytest.mark.parametrize("contended", ["adamw", "muon"])
def test_nothing_is_confirmed_with_a_contended_step_time(optimize, executor, tmp_path, contended):
    def disturb(job, outcome):
        if job.trial or not outcome.throughput or job.settings.optimizer.name != contended:
            return outcome
        timing = outcome.throughput.model_copy(update={"cpu_wait_fraction": 0.5})
        return Outcome(throughput=timing)

    executor.edit = disturb
    answer = optimize(FEW_OPTIMIZERS, "tune=off")
    assert (answer.label, answer.is_confirmed) == (answer.baseline, False)
    finding = get_report_finding(tmp_path)
    assert finding.answer == answer.label
    assert (
        f"confirmed no recipe, so this is its baseline. The step time of {contended}"
        in finding.detail
    )
    executor.edit = lambda job, outcome: outcome
    assert optimize(FEW_OPTIMIZERS, "tune=off").high < 1


def test_report_agrees_if_a_later_finalist_meets_contention(optimize, executor, tmp_path):
    def disturb(job, outcome):
        if job.trial:  # equal losses tie the two finalists
            return (
                Outcome(convergence=tied)
                if job.probe == "convergence" and is_finalist(job)
                else outcome
            )
        is_second = len({j.settings.optimizer.name for j in executor.jobs if is_confirming(j)}) == 3
        if not (is_second and outcome.throughput and job.settings.optimizer.name == "adamw"):
            return outcome
        return Outcome(throughput=outcome.throughput.model_copy(update={"cpu_wait_fraction": 0.5}))

    def is_finalist(job):
        return job.settings.optimizer.name != "adamw"

    def is_confirming(job):
        return job.probe == "convergence" and not job.trial

    tied = Convergence(val_loss=1, curve=[])
    executor.edit = disturb
    answer = optimize("optimizer=[adamw, muon, soap]", "tune=off", "schedule=cosine", budget="1GB")
    assert (answer.label, answer.is_confirmed) == ("adamw", False)
    assert get_report_finding(tmp_path).answer == "adamw"


def test_recommended_run_was_trained_and_gives_the_reported_saving(
    optimize, executor, tmp_path, monkeypatch
):
    monkeypatch.setattr("nexus_bench.optimize.outputs.call_in_worker", lambda _, s: str(s.steps))
    answer = optimize(FEW_OPTIMIZERS, "tune=off")
    baseline, winner = load_matrix(tmp_path / "out/best.yaml").cells
    run, reference = (
        resolve_job_settings(settings, "convergence", 1)
        for settings in (winner.settings.with_steps(answer.steps), baseline.settings)
    )
    losses = [compute_loss(run, seed) for seed in winner.seeds]
    assert all(losses[seed] <= compute_loss(reference, seed) for seed in winner.seeds)
    assert answer.val_loss == pytest.approx(statistics.geometric_mean(losses))
    trained = [j.seed for j in executor.jobs if j.settings.steps == answer.steps and not j.trial]
    assert trained == [0, 1, 2]
    seconds, baseline_seconds = (s.steps * compute_step_seconds(s) for s in (run, reference))
    assert answer.ratio <= seconds / baseline_seconds <= 1.05 * answer.ratio < 0.5
    assert answer.run_time_ratio == pytest.approx(seconds / baseline_seconds)

    assert (tmp_path / "out/recipe.py").read_text() == str(answer.steps)
    assert answer.steps in [round(length * 200) for length in winner.target_lengths]
    recipe, loss, *_ = build_recommendation_findings(load_study([tmp_path / "out"]))
    assert f"Train it for {answer.steps} steps" in recipe.detail
    assert f"takes {seconds / baseline_seconds:.0%} of the baseline's time" in recipe.detail
    assert loss.detail.endswith(f"after the full 200 steps, not after {answer.steps}.")


@pytest.mark.parametrize(
    ("reaching_steps", "expected_steps"),
    [
        ([{70, *range(90, 999)}, range(85, 999)], 92),  # seed 0 misses after its crossing
        ([range(60, 90), range(75, 150)], 77),  # no bracketing length suits both seeds
    ],
)
def test_recommended_run_reaches_the_target_if_losses_are_not_monotonic(
    optimize, executor, reaching_steps, expected_steps
):
    def set_loss(job, outcome):
        if job.trial or job.probe != "convergence" or job.settings.optimizer.name != "muon":
            return outcome
        loss = 1 if job.settings.steps in reaching_steps[job.seed] else 2.2
        return Outcome(convergence=Convergence(val_loss=loss, curve=[]))

    executor.edit = set_loss
    answer = optimize(FEW_OPTIMIZERS, "tune=off", "schedule=cosine", "seeds=2", budget="1GB")
    assert (answer.label, answer.steps, answer.val_loss) == ("muon", expected_steps, 1)


def test_baseline_stays_tuned_if_one_of_its_trials_fails(optimize, executor, tmp_path):
    def fail_third_trial(job, outcome):
        jobs = [j for j in [*executor.jobs, job] if j.probe == "convergence" and j.trial]
        is_third = job in [j for j in jobs if j.settings.steps == 200][2:3]
        return Outcome(status="failed") if is_third else outcome

    executor.edit = fail_third_trial
    optimize("optimizer=adamw", "schedule=cosine", "seeds=1", budget="1GB")
    trials = load_results(tmp_path / "out").trials
    (tuned_lr,) = trials[trials.selected & (trials.phase == "rung 2")].lr
    baseline = load_matrix(tmp_path / "out/best.yaml").cells[0].settings
    assert baseline.optimizer.lr == tuned_lr != baseline.optimizer.default_lr
    reasons = trials[trials.phase == "baseline"].reason.dropna()
    assert list(reasons) == ["a trial of this recipe failed, or none gave a loss"] * 2


def test_trials_say_what_was_tried_and_why_it_lost(optimize, executor, tmp_path):
    optimize("optimizer=[adamw, muon, lion]")
    trials = load_results(tmp_path / "out").trials
    trained = trials.dropna(subset="val_loss")
    jobs = [job.settings for job in executor.jobs if job.trial and job.probe == "convergence"]
    assert sorted(
        trained[["steps", "lr", "val_loss"]].itertuples(index=False, name=None)
    ) == sorted((s.steps, s.optimizer.lr, compute_loss(s, TUNING_SEED)) for s in jobs)
    assert (trials.reason.isna() == trials.selected).all()
    lion = trials[trials.cell.str.startswith("lion")].sort_values("val_loss")
    assert set(lion.phase) == {"rung 1"}
    assert re.fullmatch("muon.* reached a lower loss in the same time", lion.reason.iloc[0])
    assert set(lion.reason[1:]) == {"other hyperparameters gave this recipe a lower loss"}
    slower = trials[(trials.phase == "execution") & trials.cell.str.contains("=all")]
    assert "a change must save 3%" in slower.reason.item()
    assert trials[trials.selected].cell.iloc[-1].startswith("muon / wsd")


@pytest.mark.parametrize(("lucky_count", "expected_bits"), [(1, 32), (2, 32), (3, 8)])
def test_variant_must_be_faster_in_every_timing(optimize, executor, lucky_count, expected_bits):
    def speed_up(job, outcome):
        if not (outcome.throughput and job.settings.state_bits == 8 and job.trial):
            return outcome
        timed = [j for j in executor.jobs if j.probe == "throughput" and j.settings.state_bits == 8]
        samples_s = [outcome.throughput.step_s * (0.8 if len(timed) < lucky_count else 1)]
        return Outcome(throughput=outcome.throughput.model_copy(update={"samples_s": samples_s}))

    executor.edit = speed_up
    optimize(
        FEW_OPTIMIZERS, "tune=off", "accumulation=2", "schedule=cosine", "seeds=1", budget="1GB"
    )
    assert (
        min(j.settings.state_bits for j in executor.jobs if j.probe == "convergence")
        == expected_bits
    )


@pytest.mark.parametrize(("memory_mb", "is_traced"), [(10_000, False), (1000, True)])
def test_slow_estimates_are_skipped_if_probes_are_safe(optimize, executor, memory_mb, is_traced):
    executor.estimate_s = 3.0
    executor.machine = replace(executor.machine, memory_bytes=memory_mb * MB)
    answer = optimize(FEW_OPTIMIZERS, "tune=off", "seeds=1", objective="loss")
    traced = {job.settings.optimizer.name for job in executor.jobs if job.settings.estimate}
    assert ("muon" in traced) == is_traced
    assert answer.label.startswith("muon")
    assert answer.peak_bytes <= 100 * MB


def test_resumed_search_repeats_the_contended_timings_that_selected(optimize, executor, capsys):
    def disturb(job, outcome):
        if not (job.trial and outcome.throughput and job.settings.optimizer.name == "muon"):
            return outcome
        contended = {"cpu_wait_fraction": 0.9, "samples_s": [10 * outcome.throughput.step_s]}
        return Outcome(throughput=outcome.throughput.model_copy(update=contended))

    executor.edit = disturb
    overrides = "optimizer=[adamw, muon, schedule_free]", "tune=off"
    assert optimize(*overrides, budget="1GB").settings["optimizer"]["name"] != "muon"
    assert "muon: its step time is contended" in capsys.readouterr().err
    executor.edit = lambda job, outcome: outcome
    assert optimize(*overrides, budget="1GB").settings["optimizer"]["name"] == "muon"


def test_interrupted_search_answers_with_the_baseline_and_resumes(optimize, executor, tmp_path):
    def interrupt(job, outcome):
        if len(executor.jobs) == 30:
            raise KeyboardInterrupt
        return outcome

    executor.edit = interrupt
    answer = optimize(FEW_OPTIMIZERS)
    assert (answer.stopped_by, answer.is_confirmed, answer.ratio) == ("interrupt", False, 1)
    assert answer.peak_bytes == compute_peak(load_winner(tmp_path)) <= 100 * MB
    assert get_report_finding(tmp_path).answer == answer.label
    last_trial = load_study([tmp_path / "out"]).recipe_trials[-1].entry
    assert (last_trial.phase, last_trial.reason) == ("rung 1", "the search ended during this phase")
    executor.edit = lambda job, outcome: outcome
    resumed = optimize(FEW_OPTIMIZERS)
    assert (resumed.stopped_by, resumed.settings["optimizer"]["name"]) == (None, "muon")
    assert optimize(FEW_OPTIMIZERS) == resumed
    assert len(set(executor.jobs)) == len(executor.jobs)


def test_time_limit_leaves_time_for_confirmation(optimize, executor, tmp_path):
    answer = optimize(FEW_OPTIMIZERS, time_limit_s=4500)
    assert executor.now_s <= 4500
    assert (answer.stopped_by, answer.is_confirmed) == ("time limit", True)
    assert answer.high < 1

    # A resumed search that confirms nothing keeps that answer.
    manifest = read_manifest(tmp_path / "out")
    assert optimize(FEW_OPTIMIZERS, time_limit_s=1000).settings == answer.settings
    resumed = read_manifest(tmp_path / "out")  # it lists the trials that have run since
    assert resumed.model_copy(update={"recipe_trials": manifest.recipe_trials}) == manifest
    stored = json.loads((tmp_path / "out/recommendation.json").read_text())
    assert stored["search_seconds"] == pytest.approx(executor.now_s)


def test_impossible_budget_names_one_that_works(optimize):
    with pytest.raises(InputError, match=r"smallest is muon|smallest is lion") as error:
        optimize(budget="1MB")
    budget = re.search(r"Use --budget (\w+\.?\w*)", str(error.value))[1]
    assert optimize("tune=off", budget=budget).peak_bytes == 24.5 * MB


def test_smallest_recipe_has_no_accumulation_if_that_costs_memory(optimize, executor):
    def add_gradients(job, outcome):
        peak_bytes = outcome.memory.peak_bytes + 500 * MB * (job.settings.accumulation > 1)
        return Outcome(memory=outcome.memory.model_copy(update={"peak_bytes": peak_bytes}))

    executor.edit = add_gradients
    with pytest.raises(InputError, match="is adamw / checkpointing=all / state_bits=8, which"):
        optimize("optimizer=adamw", "step_in_backward=false", budget="1MB")


def test_short_time_limit_names_one_that_works(optimize):
    with pytest.raises(InputError, match="too short for the baseline") as error:
        optimize(time_limit_s=60)
    minutes = re.search(r"at least --time-limit (\d+)m", str(error.value))[1]
    answer = optimize(time_limit_s=60 * int(minutes))
    assert (answer.label, answer.stopped_by) == (answer.baseline, "time limit")


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ([], {"objective": "througput"}, 'Did you mean "throughput"'),
        (["batch_size=[8, 16]"], {}, "batch_size has 2 values"),
        (["device=h100"], {}, "needs a GPU of type h100"),
        (["estimate=true"], {}, "use nexus-bench estimate"),
        (["parallelism=ddp"], {}, "share one processor.*--objective loss or memory"),
        (["target_lengths=[0]"], {}, "target_lengths.*greater than 0"),
        ([], {"budget": "80"}, "give a unit"),
        (
            ["steps=1", "optimizer.lr=1e-7", "tune=off"],
            {},
            "does not lower.*--objective throughput",
        ),
    ],
)
def test_bad_input_says_what_would_work(optimize, overrides, options, message):
    with pytest.raises(InputError, match=message):
        optimize(*overrides, **options)


def test_reuse_untracked_reaches_the_store(optimize, executor, monkeypatch):
    contexts = []
    monkeypatch.setattr(
        "nexus_bench.optimize.search.RecordStore",
        lambda directory, context: contexts.append(context) or RecordStore(directory, context),
    )
    optimize("optimizer=adamw", "tune=off", "seeds=1", objective="loss", reuse_untracked=True)
    assert [context.reuse_untracked for context in contexts] == [True]


def test_failing_baseline_is_not_reported_as_a_small_budget(optimize, executor):
    executor.edit = lambda job, outcome: Outcome(status="failed", reason="shape mismatch")
    with pytest.raises(RunnerError, match="the baseline, adamw: failed: shape mismatch"):
        optimize()


def test_users_recipe_file_is_not_overwritten(optimize, executor, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/recipe.py").write_text("mine")
    with pytest.raises(InputError, match=r"recipe\.py: would be overwritten"):
        optimize()
    assert (executor.jobs, (tmp_path / "out/recipe.py").read_text()) == ([], "mine")
