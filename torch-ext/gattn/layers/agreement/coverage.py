"""Which lines of some functions ran, and which of their branches went both ways."""

import dis
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from .source import with_nested


class Coverage:
    """It follows instructions, since one line may hold several branches, and an `if` may have no `else`."""

    def __init__(self, functions: Iterable[CodeType]) -> None:
        # For each instruction that ran, as (offset, line): the offsets of those that came next.
        self.successors: dict[CodeType, dict[tuple[int, int], set[int]]] = {
            code: defaultdict(set) for function in functions for code in with_nested(function)
        }

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record what runs in this thread."""
        outer = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports no instruction unless some frame asked beforehand
        sys.settrace(self._trace_call)
        try:
            yield
        finally:
            sys.settrace(outer)

    def _trace_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if (successors := self.successors.get(frame.f_code)) is None:
            return None
        after_previous: set[int] = set()

        def trace(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal after_previous
            if event == "opcode":
                after_previous.add(frame.f_lasti)
                after_previous = successors[frame.f_lasti, frame.f_lineno]
            return trace

        frame.f_trace = trace  # Python 3.13 reports none unless this is set first
        frame.f_trace_opcodes = True
        return trace

    def lines_run(self, function: CodeType) -> set[int]:
        return {line for code in with_nested(function) for _, line in self.successors[code]}

    def one_way_lines(self, function: CodeType) -> set[int | None]:
        """The lines with a branch that went only one way: they have more conditional jumps than were seen to fork."""
        jumps: Counter[int | None] = Counter()
        for code in with_nested(function):
            for instruction in dis.get_instructions(code):
                if instruction.positions and ("_IF_" in instruction.opname or instruction.opname == "FOR_ITER"):
                    jumps[instruction.positions.lineno] += 1
            jumps.subtract(line for (_, line), following in self.successors[code].items() if len(following) > 1)
        return set(+jumps)
