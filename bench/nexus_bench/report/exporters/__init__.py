"""The output formats of a report: HTML, Markdown, CSV and the terminal."""
