"""The CPU backend's `backend_options`."""

from dataclasses import dataclass

from anychip import AnychipError


@dataclass(frozen=True, kw_only=True)
class CpuOptions:
    #: Threads for each process. By default, the usable cores divided among the machine's ranks.
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.threads is not None and self.threads < 1:
            raise AnychipError(f"The backend option 'threads' is {self.threads}. Give 1 or more.")
