"""Shared primitives: prices and ticks, hashing, validation, random numbers, saved state and compilation."""
