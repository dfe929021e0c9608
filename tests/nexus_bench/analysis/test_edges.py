"""Which options at an edge of their range are flagged."""

import pytest

from nexus_bench.analysis.edges import list_flagged_paths
from nexus_bench.records.manifest import SearchEntry, TrialEntry
from nexus_bench.records.search_range import SearchRange

PATH = "optimizer.weight_decay"


@pytest.mark.parametrize(
    ("scales", "is_flagged"),
    [
        ([{1: 2.0, 0.5: 2.1}], True),
        ([{1: 2.0, 0.5: 2.005}], False),
        ([{1: 2.0, 0.95: 2.005, 0.5: 2.1}], True),
        ([{0: 2.0, 0.5: 2.1}], False),
        ([{1: 2.0}], True),
        ([{1: 2.0, 0.5: 2.005}, {1: 1.5}], False),
        ([{1: 2.0, 0.5: 2.005}, {1: 1.5, 0.5: 1.6}], True),
    ],
)
def test_edge_is_flagged_unless_a_distant_value_is_as_good(scales, is_flagged):
    searches = [
        SearchEntry(
            cells=[str(index)],
            space={},
            ranges={PATH: SearchRange(low=0, high=1, scale="linear")},
            warm_start=str(index - 1) if index else None,
            trials=[TrialEntry(values={PATH: value}, key=f"{index}-{value}") for value in trials],
            best=0,
            at_edge=False,
            edges=[PATH],
        )
        for index, trials in enumerate(scales)
    ]
    losses = {f"{i}-{v}": loss for i, trials in enumerate(scales) for v, loss in trials.items()}
    assert list_flagged_paths(searches[-1], searches, losses) == [PATH] * is_flagged
