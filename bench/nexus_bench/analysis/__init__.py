"""Statistical analysis of records: estimates, claim verdicts, rankings and the regression gate."""
