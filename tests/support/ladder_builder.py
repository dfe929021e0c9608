"""Result directories with a ladder, whose losses are known."""

from nexus_bench.records.manifest import ClaimEntry
from tests.support.result_builder import STEPS, ResultBuilder

BASELINE_LOSSES = (2.0, 2.0, 2.0)
# Against a limit of +1%.
LOSSES_BY_VERDICT = {
    "confirmed": (2.0, 2.002, 1.998),
    "refuted": (2.4, 2.402, 2.398),
    "inconclusive": (1.9, 2.0, 2.1),
}


def build_ladder(path, *rungs, first_rung=0, is_ladder=True):
    """Return a builder with `lion-quality` at 100k, 400k, 1.6M... tokens.

    Each of `rungs` is a key of `LOSSES_BY_VERDICT`, or Lion's losses.
    """
    builder, cases = ResultBuilder(path), []
    for index, losses in enumerate(rungs, first_rung):
        rung = index - first_rung if is_ladder else None
        baseline, cell = f"adamw / {index}", f"lion / {index}"
        for name, label, cell_losses in (
            ("adamw", baseline, BASELINE_LOSSES),
            ("lion", cell, LOSSES_BY_VERDICT.get(losses, losses)),
        ):
            builder.add_cell(
                label,
                losses=cell_losses,
                settings={"optimizer": {"name": name, "lr": None}, "batch_size": 4**index},
                tokens_per_step=100_000 * 4**index // STEPS,
                baseline=baseline,
                rung=rung,
            )
        cases.append({"cell": cell, "baseline": baseline, "figure": 0, "rung": rung})
    criterion = {"metric": "val_loss", "unit": "overhead", "kind": "at_most", "tolerance": 1}
    builder.claims.append(ClaimEntry(id="lion-quality", cases=cases, **criterion))
    return builder
