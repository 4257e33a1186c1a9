"""Messages and progress bars. A bar is live on a terminal or in a notebook, and plain lines elsewhere."""

import html
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from rich import filesize
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from mlm_tpu import heartbeat
from mlm_tpu.redaction import redact

_TERMINAL_REFRESH_SECONDS = 0.2
_NOTEBOOK_REFRESH_SECONDS = 1.0
_LOG_REFRESH_SECONDS = 30.0


def _plain_console(*, stderr: bool) -> Console:
    # Messages quote users' text, so none of it may be read as markup.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)


_IN_NOTEBOOK = Console().is_jupyter
_stdout = _plain_console(stderr=False)
_stderr = _plain_console(stderr=True)
_default_console = _stdout if _IN_NOTEBOOK else _stderr  # A notebook shows standard error in red.
_console = _default_console

if _IN_NOTEBOOK:  # tqdm warns of this when Transformers imports it. Our bars need no widgets.
    warnings.filterwarnings("ignore", "IProgress not found")


@contextmanager
def on_stdout() -> Iterator[None]:
    """Send messages to standard output, for a command whose log is its result."""
    global _console
    _console = _stdout
    try:
        yield
    finally:
        _console = _default_console


def say(text: str) -> None:
    """Print a message."""
    _console.print(redact(text))


def warn(text: str) -> None:
    """Print a warning. It goes to standard error, unless the messages go to a terminal."""
    destination = _console if _console.is_terminal else _stderr
    destination.print(f"Warning: {redact(text)}", style="yellow")


def printable(text: str) -> str:
    """The text with its control characters escaped, so that a corpus cannot steer the terminal."""
    return "".join(_escape(character) for character in text)


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


@dataclass
class ProgressBar:
    """The progress of a slow piece of work. The caller advances `done`; `total` is None where it is unknown."""

    title: str
    total: int | None
    done: int
    in_bytes: bool = False
    started: float = field(default_factory=time.monotonic)
    _done_at_start: int = field(init=False)

    def __post_init__(self) -> None:
        self._done_at_start = self.done

    def __str__(self) -> str:
        seconds = time.monotonic() - self.started
        if not self.total:
            return f"{self.title}: {seconds:.0f} s so far"
        share = f"{self.done / self.total:.0%}"
        if self.in_bytes:
            share += f" of {filesize.decimal(self.total)}"
        return ", ".join(filter(None, [f"{self.title}: {share}", f"{seconds:.0f} s so far", self.time_left()]))

    def time_left(self) -> str:
        """At the mean speed so far. It is empty until there is one."""
        progress = self.done - self._done_at_start
        if not self.total or progress <= 0:
            return ""
        seconds = (time.monotonic() - self.started) * max(self.total - self.done, 0) / progress
        return f"about {timedelta(seconds=round(seconds))} left"


class _Display(NamedTuple):
    """How to redraw a progress bar, and how often."""

    refresh: Callable[[], object]
    interval_seconds: float


@contextmanager
def progress_bar(
    title: str, total: int | None = None, done: int = 0, *, in_bytes: bool = False, is_waiting: bool = False
) -> Iterator[ProgressBar]:
    """Show a progress bar while the block runs. One that `is_waiting` for another host never counts as hung."""
    bar = ProgressBar(redact(title), total, done, in_bytes)
    heartbeat.beat()
    with _open_display(bar) as display, _refresh_in_background(display, bar, is_waiting=is_waiting):
        yield bar
    heartbeat.beat()


@contextmanager
def _refresh_in_background(display: _Display, bar: ProgressBar, *, is_waiting: bool) -> Iterator[None]:
    """Redraw from a thread, so that one long call never looks frozen."""
    finished = threading.Event()

    def refresh_until_finished() -> None:
        last_done = bar.done
        while not finished.wait(display.interval_seconds):
            display.refresh()
            if is_waiting or bar.done != last_done:
                last_done = bar.done
                heartbeat.beat()

    thread = threading.Thread(target=refresh_until_finished, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _open_display(bar: ProgressBar) -> AbstractContextManager[_Display]:
    if _IN_NOTEBOOK:
        return _notebook_display(bar)
    if _console.is_interactive:
        return _terminal_display(bar)
    return _log_display(bar)


@contextmanager
def _log_display(bar: ProgressBar) -> Iterator[_Display]:
    """A progress bar as plain lines, for a file or a pipe."""
    say(f"{bar.title} ...")
    yield _Display(lambda: say(str(bar)), _LOG_REFRESH_SECONDS)


@contextmanager
def _terminal_display(bar: ProgressBar) -> Iterator[_Display]:
    """A live progress bar, which is erased at the end."""
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn() if bar.in_bytes else TaskProgressColumn(),
        TimeElapsedColumn(),
        # Rich's own estimate is from the last 30 seconds, in which no large part may have been finished.
        TextColumn("{task.fields[time_left]}"),
        console=_console,
        transient=True,
    )
    task = progress.add_task(bar.title, total=bar.total, completed=bar.done, time_left="")

    def refresh() -> None:
        progress.update(task, completed=bar.done, time_left=bar.time_left())

    with progress:
        yield _Display(refresh, _TERMINAL_REFRESH_SECONDS)


@contextmanager
def _notebook_display(bar: ProgressBar) -> Iterator[_Display]:
    """A progress bar in plain HTML, which needs no widget extension."""
    from IPython.display import HTML, display

    def render() -> HTML:
        attributes = f' value="{bar.done}" max="{bar.total}"' if bar.total else ""
        return HTML(f"<progress{attributes}></progress> {html.escape(str(bar))}")

    handle = display(render(), display_id=True)
    try:
        yield _Display(lambda: handle.update(render()), _NOTEBOOK_REFRESH_SECONDS)
    finally:
        handle.update(HTML(""))
