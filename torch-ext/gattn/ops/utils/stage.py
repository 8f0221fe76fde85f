"""A stage of an op that has several kernels, and the choice among them."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from .launch import log_path

Chosen = TypeVar("Chosen")


class Candidate(NamedTuple, Generic[Chosen]):
    """Both functions take the arguments of `Stage.choose`."""

    name: str  # for the log
    configure: Callable[..., Chosen]  # the kernel or its launcher, with its launch config. It may import the kernel
    unsupported_reason: Callable[..., str | None] = lambda *arguments: None


class Stage(Generic[Chosen]):
    """The candidates are in order of preference, and the last takes every call. A new card's kernel is one more."""

    def __init__(self, name: str, *candidates: Candidate[Chosen]) -> None:
        self.name, self.candidates = name, candidates

    def choose(self, *arguments: Any) -> Chosen:
        """It logs the choice, with the reasons why the earlier candidates were passed over."""
        reasons = []
        for candidate in self.candidates:
            if (reason := candidate.unsupported_reason(*arguments)) is None:
                break
            reasons.append(reason)
        else:
            raise NotImplementedError(f"{self.name} has no kernel for this call, because {' and '.join(reasons)}")
        log_path(self.name, f"{candidate.name}, because {' and '.join(reasons)}" if reasons else candidate.name)
        return candidate.configure(*arguments)


def portable(configure: Callable[..., Chosen]) -> Candidate[Chosen]:
    return Candidate("the portable kernel", configure)
