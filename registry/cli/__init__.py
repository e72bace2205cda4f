"""The library's commands. Each imports what it needs when it runs, so that `tvec --help` is instant."""
