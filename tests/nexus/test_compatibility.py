"""The library raises its errors from the table of conflicts, and the suite skips from it."""

import re
from string import Formatter

import pytest

from nexus.compatibility import CONFLICTS, Features, require_compatible
from nexus_bench.spec.compatibility import RULES


@pytest.mark.parametrize("conflict", CONFLICTS, ids=lambda c: f"{c.first}-{c.second}")
def test_only_both_features_of_a_conflict_raise(conflict):
    assert {conflict.first, conflict.second} <= Features.__annotations__.keys()
    require_compatible(**{conflict.first: True, conflict.second: False})
    require_compatible(**{conflict.second: True})
    with pytest.raises(ValueError, match=re.escape(conflict.remedy)):
        require_compatible(**{conflict.first: True, conflict.second: True})


def test_suite_has_a_rule_for_every_conflict_that_a_matrix_can_express():
    def strip_fields(template):
        return "".join(text for text, *_ in Formatter().parse(template))

    reasons = {strip_fields(rule.reason) for rules in RULES.values() for rule in rules}
    missing = [(c.first, c.second) for c in CONFLICTS if strip_fields(c.reason) not in reasons]
    assert missing == [("pipeline", "sharding"), ("pipeline", "budget_bytes")]
