"""`python -m pipelines` is `tvec`."""

from pipelines.cli import main

main()
