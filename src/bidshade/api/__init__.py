"""The Python API for backtests: `bidshade.replay`, `tune` and `train`. The CLI commands are thin layers over it."""
