"""Imports results into reports/, and generates every published table and plot from them."""
