"""Rendering of replay, tuning and exchange-study results as text, tables, charts and HTML."""
