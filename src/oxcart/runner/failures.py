"""Putting an exception into words that can be stored, whatever tricks it plays."""

import traceback

from oxcart import codec
from oxcart.errors import Fail, InvalidResult, OxcartError
from oxcart.jobcontext import storable

MAX_ERROR = 2_000
MAX_TRACEBACK = 12_000
MAX_DETAILS = 64 * 1024


def explanation_of(error: BaseException) -> str:
    """For an error that stops a runner. Oxcart's own say enough without a traceback."""
    problem = str(error) if isinstance(error, OxcartError) else traceback_of(error)
    return storable(problem or summary_of(error), MAX_TRACEBACK)


def summary_of(error: BaseException) -> str:
    try:
        message = str(error)
    except BaseException:
        message = "<its message could not be made>"
    name = type(error).__name__
    return storable(f"{name}: {message}" if message else name, MAX_ERROR)


def traceback_of(error: BaseException) -> str | None:
    if (own_frame := error.__traceback__) is None:
        return None
    try:
        lines = traceback.format_exception(type(error), error, own_frame.tb_next)
    except BaseException:
        return None
    return storable("".join(lines), MAX_TRACEBACK)


def details_of(error: Fail) -> str | None:
    if getattr(error, "details", None) is None:
        return None
    try:
        return codec.dump(error.details, what="Fail's details", limit=MAX_DETAILS).decode()
    except InvalidResult as refusal:
        return codec.dump(str(refusal), what="Fail's details").decode()
