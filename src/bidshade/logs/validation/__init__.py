"""Validation of parsed columns, within one source and across all sources."""
