"""Parsers of column names, numbers and timestamps."""
