"""Errors that name a drop-in's own arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping

Names = Mapping[str, str]  # from the call's keywords to a drop-in's arguments

# A message starts with a keyword. Further on, only those with an underscore are not also words.
_KEYWORD = re.compile(r"^\w+|\b\w+_\w+")
_ADVICE_ON_LOGS = re.compile(r" \([^()]*log_mode[^()]*\)")  # which no drop-in takes
# A GPU reports a conflict without saying which of these held it.
_ALL_SLOTS = "read_slots, write_slots, token_slots or checkpoint_slots"


def refuse(name: str, expected: str, got: str) -> ValueError:
    return ValueError(f"{name}: expected {expected}, got {got}")


def refuse_type(name: str, expected: str, got: object) -> TypeError:
    kind = getattr(got, "dtype", type(got).__name__)
    return TypeError(f"{name}: expected {expected}, got {kind}")


def refuse_given(reason: str, **arguments: object) -> None:
    """For arguments that would otherwise have no effect."""
    for name, value in arguments.items():
        if value is not None:
            raise refuse(name, f"None {reason}", f"a {type(value).__name__}")


def require_together(**pair: object) -> None:
    (name, value), (other_name, other) = pair.items()
    if (value is None) != (other is None):
        raise refuse(name, f"it and {other_name} together", "only one of them")


def rename(error: Exception, names: Names) -> None:
    """Rewrites the call's message in the drop-in's terms."""
    message = _ADVICE_ON_LOGS.sub("", str(error))
    slots = dict.fromkeys(names[name] for name in ("read_slots", "token_slots") if name in names)
    message = message.replace(_ALL_SLOTS, " or ".join(slots) or _ALL_SLOTS)
    error.args = (_KEYWORD.sub(lambda word: names.get(word[0], word[0]), message),)
