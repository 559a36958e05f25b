"""The number that a worked solution arrives at."""

import re

_NUMBER = (
    r"(?P<minus>(?<![\w)])[-\u2212])?[$€£]?"  # in 10-3, the dash is no sign
    r"(?=[0-9]|(?<![\w.])\.[0-9])(?P<whole>[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]*)(?:\.(?P<fraction>[0-9]+))?"
)
_ANY, _MARKED = re.compile(_NUMBER), re.compile(r"####[\s*:$]*" + _NUMBER)


def final_number(text: str) -> str | None:
    """The one that follows ####, else the last. As JSON spells it, for a float would round a long one."""
    found = _MARKED.search(text) or next(reversed(list(_ANY.finditer(text))), None)
    if not found:
        return None
    whole, fraction = found["whole"].replace(",", "").lstrip("0") or "0", (found["fraction"] or "").rstrip("0")
    digits = f"{whole}.{fraction}" if fraction else whole
    return f"-{digits}" if found["minus"] and digits != "0" else digits
