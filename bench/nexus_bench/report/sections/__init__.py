"""The sections of a report. Each module turns a study into tables or summary findings."""
