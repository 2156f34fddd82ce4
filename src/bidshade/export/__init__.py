"""Embedded scoring: the snapshot format, the read-only Scorer, the native library and its bindings."""
