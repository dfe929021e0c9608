"""Runs `nexus-bench history` on real repositories of 40 commits, with planted changes."""

import time

from tests.support.history import TRAINING_SCRIPT, GitRepository, format_costs, format_matrix

COMMIT_COUNT = 40
SLOWDOWN_COMMIT, BUFFER_COMMIT, CREEP_COMMITS = 7, 13, range(20, 35)
# The step takes milliseconds, and loading its batch, which is not slowed, only microseconds.
MATRIX = format_matrix("measure: [memory, throughput, convergence]\nseeds: 1", 512, 128)


def create_repository(directory, costs):
    """Return a repository with one commit for each text in `costs`, and the commits' hashes."""
    repository = GitRepository(directory)
    files = {"train.py": TRAINING_SCRIPT, "m.yaml": MATRIX}
    return repository, [
        repository.commit(f"Commit {index}", files | {"costs.py": text, "NEWS": str(index)})
        for index, text in enumerate(costs)
    ]


def list_changes(rows, commits):
    """Return the indices of the flagged commits, by metric, direction and the range's note."""
    changes = {}
    for row in (row for row in rows if row["change"]):
        key = row["metric"], row["change"], row["note"]
        changes.setdefault(key, []).append(commits.index(row["commit"]))
    return changes


def is_planted_creep(key, indices):
    metric, direction, note = key
    return (
        (metric, direction) == ("step_s", "regression")
        and note.startswith("gradually")
        # An end of the range is uncertain by the commits that add up to the 5% threshold.
        and abs(indices[0] - CREEP_COMMITS[0]) <= 5
        and abs(indices[-1] - CREEP_COMMITS[-1]) <= 5
    )


def test_planted_changes_are_found(compare, tmp_path):
    costs = [
        format_costs(
            buffer_size=2**16 * (index >= BUFFER_COMMIT),
            slowdown=1.1 ** (index >= SLOWDOWN_COMMIT)
            * 1.01 ** sum(index >= commit for commit in CREEP_COMMITS),
        )
        for index in range(COMMIT_COUNT)
    ]
    repository, commits = create_repository(tmp_path, costs)
    start = time.perf_counter()
    exit_code, output, rows = repository.run_history(f"main~{COMMIT_COUNT - 1}..main")
    seconds = time.perf_counter() - start
    print(output)
    assert exit_code == 1
    changes = list_changes(rows, commits)
    print(changes)
    found_count = (
        (changes.get(("step_s", "regression", "")) == [SLOWDOWN_COMMIT])
        + (changes.get(("peak_bytes", "regression", "")) == [BUFFER_COMMIT])
        + any(is_planted_creep(*item) for item in changes.items())
    )
    # Unlike an assertion, a missed target keeps the other results.
    size, zero_changes = "40 commits, 5 rounds", {"unit": "changes", "at_most": 0}
    compare("A history with three planted changes", size, seconds, at_most=600)
    compare("Planted changes that it does not locate", size, 3 - found_count, **zero_changes)
    compare("Other changes that it reports", size, len(changes) - found_count, **zero_changes)

    start = time.perf_counter()
    _, output, repeated_rows = repository.run_history(f"main~{COMMIT_COUNT - 1}..main")
    compare("The same history again", size, time.perf_counter() - start, at_most=20)
    # A commit whose runs waited for a CPU is measured again, which changes its rows.
    repeated_count = output.count("Measuring")
    compare("Commits that it measures again", size, repeated_count, unit="commits", at_most=0)
    assert repeated_count or repeated_rows == rows


def test_bisection_finds_a_single_change(compare, tmp_path):
    costs = [format_costs(slowdown=1.1 ** (index >= 23)) for index in range(COMMIT_COUNT)]
    repository, commits = create_repository(tmp_path, costs)
    exit_code, output, rows = repository.run_history("main", "--bisect")
    print(output)
    assert exit_code == 1
    is_found = list_changes(rows, commits) == {("step_s", "regression", ""): [23]}
    what = "Slowdowns that bisection does not attribute to their commit alone"
    compare(what, "40 commits", int(not is_found), unit="changes", at_most=0)
    count = len({row["commit"] for row in rows})
    compare("Bisecting a 10% slowdown", "40 commits", count, unit="commits", at_most=8)
