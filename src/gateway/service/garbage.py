"""Python's full collections stall every stream, for as long as they take to walk the libraries: 0.15 s with Ray's."""

import gc


def freeze() -> None:
    """Keeps all that exists now out of later collections."""
    gc.collect()
    gc.freeze()


def collect_all() -> None:
    """Also what was frozen."""
    if gc.get_freeze_count():
        gc.unfreeze()
        freeze()
    else:
        gc.collect()
