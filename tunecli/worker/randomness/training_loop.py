"""Finding the point at which a function or script has finished its set-up and begins to train.

Set-up, such as a train/validation split, may come before or after the checkpoint is loaded, and
must draw the same numbers in every attempt. So a restored random state takes effect only when the
training loop is entered: the outermost loop that was running when the checkpoint was written.
"""

import dis
import re
import sys
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from types import CodeType, FrameType

from msgspec import Struct

from tunecli.model.package_paths import PACKAGE_DIRECTORY
from tunecli.worker.libraries import is_library_path

#: If no loop was recorded, or its function was edited, a loop that uses such a name is taken.
_TRAINING_NAME = re.compile(r"^(report|checkpoint_dir|dump)$|save")
_NAME_OPERATIONS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_DEREF")
#: The `sys.monitoring` identifiers that are not reserved for debuggers, coverage or profilers.
_TOOL_IDS = (4, 3)


class _Loop(Struct, frozen=True):
    #: The function's name, a checksum of its bytecode, and the loop's offset in that.
    identifier: str
    offsets: range
    first_line: int | None
    has_training_name: bool


def find_running_loop(frame: FrameType | None) -> tuple[str, FrameType] | None:
    """Return the identifier and frame of the outermost loop, not tunecli's, around `frame`."""
    found = None
    while frame:
        if not frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
            for loop in _list_loops(frame.f_code):
                if frame.f_lasti in loop.offsets:
                    found = (loop.identifier, frame)
                    break
        frame = frame.f_back
    return found


def list_enclosing_loops(site: Iterable[tuple[CodeType, int]]) -> list[str]:
    """Return the identifiers of the loops, not tunecli's, around the code and offsets in `site`."""
    identifiers = []
    for code, offset in site:
        if not code.co_filename.startswith(PACKAGE_DIRECTORY):
            identifiers += [loop.identifier for loop in _list_loops(code) if offset in loop.offsets]
    return identifiers


class LoopEntryWatcher:
    """Calls `on_entry` once, with the frame that enters the training loop."""

    def __init__(self, identifier: str | None, on_entry: Callable[[FrameType], None]) -> None:
        """`identifier` is from `find_running_loop` in an earlier attempt, or None if unknown."""
        self._identifier = identifier
        self._function_name = identifier and identifier.partition(" ")[0]
        self._on_entry = on_entry
        self._tool_id: int | None = None

    def start(self) -> None:
        """Watch each line until the loop is entered; a line costs one callback at most."""
        running = find_running_loop(sys._getframe())
        if running and running[0] == self._identifier:
            self._on_entry(running[1])
            return
        self.watch_lines()

    def watch_lines(self) -> None:
        """Like `start`, but in a running loop, wait for the start of its next iteration."""
        monitoring = sys.monitoring
        free_ids = [tool_id for tool_id in _TOOL_IDS if monitoring.get_tool(tool_id) is None]
        if not free_ids:
            return
        self._tool_id = free_ids[0]
        monitoring.use_tool_id(self._tool_id, "tunecli")
        monitoring.register_callback(self._tool_id, monitoring.events.LINE, self._on_line)
        monitoring.set_events(self._tool_id, monitoring.events.LINE)
        monitoring.restart_events()  # An earlier trial of this process may have disabled lines.

    def stop(self) -> None:
        """Stop watching. It may be called more than once."""
        tool_id = self._tool_id
        self._tool_id = None
        if tool_id is not None:
            sys.monitoring.free_tool_id(tool_id)

    def _on_line(self, code: CodeType, line: int) -> object:
        if self._is_loop_entry(code, line):
            self.stop()
            self._on_entry(sys._getframe(1))
            return None
        return sys.monitoring.DISABLE

    def _is_loop_entry(self, code: CodeType, line: int) -> bool:
        if self._function_name and code.co_qualname != self._function_name:
            return False
        path = code.co_filename
        is_user_code = not (
            path.startswith((PACKAGE_DIRECTORY, "<frozen")) or is_library_path(path)
        )
        if not is_user_code and (not self._function_name or code.co_name == "<module>"):
            return False
        loops = _list_loops(code)
        candidates = [loop for loop in loops if loop.identifier == self._identifier]
        if not candidates and is_user_code:
            candidates = [loop for loop in loops if loop.has_training_name]
        return any(loop.first_line == line for loop in candidates)


@cache
def _list_loops(code: CodeType) -> list[_Loop]:
    """Return the loops of `code`, each before the loops that it contains."""
    instructions = {}
    end_offsets = {}
    for instruction in dis.get_instructions(code):
        # Exception handlers are compiled to the end. Their jumps back span unrelated code.
        if instruction.opname == "PUSH_EXC_INFO":
            break
        instructions[instruction.offset] = instruction
        if instruction.opname == "JUMP_BACKWARD":
            end_offsets[instruction.argval] = instruction.offset
    prefix = f"{code.co_qualname} {zlib.crc32(code.co_code):08x}"
    loops = []
    for start, end in sorted(end_offsets.items()):
        offsets = range(start, end + 1)
        body = [instructions[offset] for offset in offsets if offset in instructions]
        names = [item.argval for item in body if item.opname in _NAME_OPERATIONS]
        has_training_name = any(_TRAINING_NAME.search(name) for name in names)
        loops.append(_Loop(f"{prefix} {start}", offsets, body[0].line_number, has_training_name))
    return loops
