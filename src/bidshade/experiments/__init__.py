"""Savings and confidence intervals of randomized arms against the holdout."""
