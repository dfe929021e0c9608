"""The figures of a report. Each is plotted once and saved as SVG and PDF."""
