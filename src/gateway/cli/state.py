"""Where the state directory is."""

import os
from pathlib import Path


def state_directory(given: Path | None) -> Path:
    if given:
        return Path(os.path.expanduser(given))  # noqa: PTH111 - pathlib's raises where a user has no home
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    return state_directory((base if base.is_absolute() else Path("~/.local/state")) / "gateway")
