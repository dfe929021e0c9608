import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_bench.analysis.intervals import Estimate
from nexus_bench.report.formatting import (
    format_estimate,
    format_list,
    format_quantity,
    format_ratio,
    format_recall,
)
from nexus_bench.text import escape_unprintable


@pytest.mark.parametrize(
    ("quantity", "value", "text"),
    [
        ("peak_bytes", 0, "0 B"),
        ("peak_bytes", 1536, "1.50 KiB"),
        ("peak_bytes", 80 * 2**30, "80.0 GiB"),
        ("step_s", 0.01234, "12.3 ms"),
        ("step_s", 0.00005, "0.0500 ms"),
        ("seconds_to_target", 90, "1.50 min"),
        ("tokens_per_s", 45_600, "45.6k"),
        ("steps_to_target", 12_000, "12,000"),
        ("val_loss", 2, "2.000"),
    ],
)
def test_quantities_use_a_suitable_unit(quantity, value, text):
    assert format_quantity(quantity, value) == text


def test_a_censored_estimate_is_shown_as_an_inequality():
    assert format_estimate("steps_to_target", Estimate(35, open_below=True)).text == "≤ 35"
    assert format_ratio(Estimate(1.4, open_above=True)).text.startswith("> 1.40")


@given(st.floats(0.5, 2).filter(lambda value: abs(value - 1) > 1e-4))
def test_a_changed_ratio_never_rounds_to_one(value):
    assert float(format_ratio(Estimate(value)).text[:-1]) != 1


def test_the_interval_of_a_recall_is_mirrored_and_never_negative():
    assert format_recall(Estimate.from_samples([0.39, 0.4, 0.41])).interval == "57.4\N{EN DASH}62.4"
    assert format_recall(Estimate.from_samples([0.9, 0.99])).interval.startswith("0.0")


def test_long_lists_are_truncated_with_a_count():
    assert [format_list("abcde"[:n]) for n in (0, 1, 2, 5)] == [
        "",
        "a",
        "a and b",
        "a, b, c and 2 more",
    ]


@given(st.text(st.characters()))
def test_any_text_becomes_one_printable_line(text):
    assert escape_unprintable(text).isprintable()
