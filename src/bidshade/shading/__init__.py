"""Bid shading: the Shader, its policies and its compiled runtime."""
