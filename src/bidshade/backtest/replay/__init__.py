"""Replay of logs through policies, and the results."""
