"""The error for a checkpoint that cannot be used."""

from pathlib import Path


class CheckpointError(ValueError):
    """One line that names the file and the cause."""

    def __init__(self, source: str | Path, cause: str) -> None:
        super().__init__(source, cause)

    def __str__(self) -> str:
        return "{}: {}".format(*self.args)
