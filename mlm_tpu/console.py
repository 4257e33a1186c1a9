"""What the user sees while waiting: a live bar on a terminal or in a notebook, plain lines elsewhere."""

import html
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

HEARTBEAT_SECONDS = 30.0
Display = tuple[Callable[[], object], float]  # what refreshes it, and how often

# Messages quote users' text, so none of it is read as markup.
_stdout, _stderr = (
    Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)
    for stderr in (False, True)
)
_IN_A_NOTEBOOK = Console().is_jupyter
_usual = _console = _stdout if _IN_A_NOTEBOOK else _stderr  # A notebook shows standard error in red.


@contextmanager
def on_stdout() -> Iterator[None]:
    """For a command whose log is its output. Others keep standard output for their result."""
    global _console
    _console = _stdout
    try:
        yield
    finally:
        _console = _usual


def say(text: str) -> None:
    _console.print(text)


def warn(text: str) -> None:
    (_console if _console.is_terminal else _stderr).print(f"Warning: {text}", style="yellow")


def printable(text: str) -> str:
    """Corpus text must not steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


@dataclass
class ProgressBar:
    """A slow piece of work. Whoever does it sets `done`, out of `total` where that is known."""

    title: str
    total: int | None
    done: int
    started: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        share = f"{self.done / self.total:.0%}, " if self.total else ""
        return f"{self.title}: {share}{time.monotonic() - self.started:.0f} s so far"


@contextmanager
def progress_bar(title: str, total: int | None = None, done: int = 0) -> Iterator[ProgressBar]:
    """Show `title` while the block runs. A thread keeps it alive, so a long call never looks frozen."""
    current, finished = ProgressBar(title, total, done), threading.Event()
    display = _in_a_notebook if _IN_A_NOTEBOOK else _on_a_terminal if _console.is_interactive else _in_lines
    with display(current) as (refresh, seconds):

        def keep_alive() -> None:
            while not finished.wait(seconds):
                refresh()

        thread = threading.Thread(target=keep_alive, daemon=True)
        thread.start()
        try:
            yield current
        finally:
            finished.set()
            thread.join()


@contextmanager
def _in_lines(current: ProgressBar) -> Iterator[Display]:
    say(f"{current.title} ...")
    yield lambda: say(str(current)), HEARTBEAT_SECONDS


@contextmanager
def _on_a_terminal(current: ProgressBar) -> Iterator[Display]:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(*columns, TimeElapsedColumn(), TimeRemainingColumn(), console=_console, transient=True)
    task = bar.add_task(current.title, total=current.total, completed=current.done)
    with bar:
        yield lambda: bar.update(task, completed=current.done), 0.2


@contextmanager
def _in_a_notebook(current: ProgressBar) -> Iterator[Display]:
    """Plain HTML, which needs no widget extension."""
    from IPython.display import HTML, display

    def bar() -> HTML:
        share = f' value="{current.done}" max="{current.total}"' if current.total else ""
        return HTML(f"<progress{share}></progress> {html.escape(str(current))}")

    shown = display(bar(), display_id=True)
    try:
        yield lambda: shown.update(bar()), 1.0
    finally:
        shown.update(HTML(""))
