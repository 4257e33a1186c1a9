"""Failures that are reported in a few lines, without a traceback."""


class UserError(Exception):
    """A mistake in the config, the data or the surroundings. The message names the cause and the remedy."""


class Interrupted(Exception):
    """The run was stopped from outside, and the same command carries it on."""


def explain(error: UserError | OSError) -> str:
    return f"{error}\nCheck the path, its permissions and the free space." if isinstance(error, OSError) else str(error)


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def require_format(found: object, supported: int, what: object) -> None:
    """Refuse something that a later release stored."""
    if found != supported:
        raise UserError(f"{what} has format {found}, and this release reads format {supported}.\nUpgrade mlm-tpu.")
