"""Baseline policies: implementations of published shading methods."""
