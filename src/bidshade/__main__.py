"""Entry point for `python -m bidshade`."""

from bidshade.cli.main import main

main()
