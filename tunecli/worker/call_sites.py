"""The position in a trainable function's code at which it reports or checkpoints."""

import dis
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NoReturn

#: The code and instruction offset of each frame, from the trainable function inwards.
CallSite = tuple[tuple[CodeType, int], ...]

#: `sys.monitoring` reserves 0, 1, 2 and 5 for debuggers, coverage, profilers and optimizers.
_MONITORING_TOOL_ID = 4
_EXITS = frozenset({"RETURN_VALUE", "RAISE_VARARGS"})
_NO_FALL_THROUGH = _EXITS | {
    "RERAISE",
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_BACKWARD_NO_INTERRUPT",
}


def get_call_site(frame: FrameType | None, root: FrameType | None) -> CallSite:
    """Return the stack from below `root` to `frame`; on another thread, its complete stack."""
    entries = []
    while frame is not None and frame is not root:
        entries.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    entries.reverse()
    return tuple(entries)


def get_generator_frames(generator: Any) -> list[FrameType]:
    """Return the frames of a suspended `generator` and its `yield from` chain, outermost first."""
    frames = []
    while getattr(generator, "gi_frame", None) is not None:
        frames.append(generator.gi_frame)
        generator = generator.gi_yieldfrom
    return frames


def is_later_in_source(site: CallSite, other: CallSite) -> bool | None:
    """Return whether `site` follows `other` in the function in which their stacks diverge.

    Returns None if no function contains both, as for two callbacks of one dispatch loop.
    """
    for (code, offset), (other_code, other_offset) in zip(site, other, strict=False):
        if code is not other_code:
            return None
        if offset != other_offset:
            line = _get_line(code, offset)
            other_line = _get_line(code, other_offset)
            if line != other_line:  # The compiler moves and duplicates blocks.
                return line > other_line
            return offset > other_offset
    return None


def precedes_loop_of(site: CallSite, other: CallSite) -> bool:
    """Return whether `other` is in a loop, and `site` comes before every loop around `other`."""
    for (code, offset), (other_code, other_offset) in zip(site, other, strict=False):
        if code is not other_code:
            return False
        if offset != other_offset:
            loop_starts = []
            for instruction in dis.get_instructions(code):
                if instruction.opname == "JUMP_BACKWARD":
                    loop_start = instruction.jump_target or 0
                    if loop_start <= other_offset < instruction.offset:
                        loop_starts.append(loop_start)
            return bool(loop_starts) and offset < min(loop_starts)
    return False


def _get_line(code: CodeType, offset: int) -> int:
    for start, end, line in code.co_lines():
        if start <= offset < end:
            return line or 0
    return 0


class LoopGuard:
    """Calls `stop` in `frame` if its loop starts an iteration that is certain to report again.

    `frame` is suspended at its last accepted result. The guard ends a function before it trains
    any further, so that a `finally` block saves the weights of that result.
    """

    def __init__(self, frame: FrameType, stop: Callable[[], NoReturn]) -> None:
        self._frame = frame
        self._report_offset = frame.f_lasti
        self._stop = stop
        self._stop_offsets: set[int] | None = None
        self._is_active = sys.monitoring.get_tool(_MONITORING_TOOL_ID) is None
        if self._is_active:
            line_event = sys.monitoring.events.LINE
            sys.monitoring.use_tool_id(_MONITORING_TOOL_ID, "tunecli")
            sys.monitoring.register_callback(_MONITORING_TOOL_ID, line_event, self._on_line)
            sys.monitoring.set_local_events(_MONITORING_TOOL_ID, frame.f_code, line_event)

    def close(self) -> None:
        """Stop monitoring the frame."""
        if self._is_active:
            self._is_active = False
            sys.monitoring.set_local_events(_MONITORING_TOOL_ID, self._frame.f_code, 0)
            sys.monitoring.free_tool_id(_MONITORING_TOOL_ID)

    def _on_line(self, code: CodeType, line: int) -> None:
        frame = sys._getframe(1)
        if frame is not self._frame or frame.f_lasti > self._report_offset:
            return
        if self._stop_offsets is None:
            self._stop_offsets = _find_offsets_that_must_reach(code, self._report_offset)
        if frame.f_lasti in self._stop_offsets:
            self.close()
            self._stop()


def _find_offsets_that_must_reach(code: CodeType, target: int) -> set[int]:
    """Return the offsets from which `code` cannot return or raise without executing `target`."""
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    predecessors: dict[int, list[int]] = {instruction.offset: [] for instruction in instructions}
    # `f_lasti` can point into the inline cache that follows an instruction.
    target = max(offset for offset in predecessors if offset <= target)
    for instruction in instructions:
        successors = [instruction.jump_target]
        if instruction.opname not in _NO_FALL_THROUGH:
            successors.append(instruction.end_offset)
        for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
            if entry.start <= instruction.offset < entry.end:
                successors.append(entry.target)
        for successor in successors:
            if successor in predecessors:
                predecessors[successor].append(instruction.offset)
    can_exit = {target}
    pending = [instruction.offset for instruction in instructions if instruction.opname in _EXITS]
    while pending:
        offset = pending.pop()
        if offset not in can_exit:
            can_exit.add(offset)
            pending += predecessors[offset]
    # The NOP of a `try:` line is outside the exception table, so raising there skips `finally`.
    offsets = {instruction.offset for instruction in instructions if instruction.opname != "NOP"}
    return offsets - can_exit
