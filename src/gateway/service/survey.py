"""One look at the files of every model, quick enough to take again and again. It reads only configs that changed."""

import contextlib
import math
import os
import re
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gateway.config.discovery import Source, holds_model, may_be_filling, scan, why_no_model
from gateway.config.manifest import Manifest
from gateway.core.adapter_config import experts_of
from gateway.core.errors import LoadError
from gateway.core.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODULES, is_model_file, model_stamp, read_json, stamp_of
from gateway.service.plan import base_reference
from gateway.service.text_setup import TEXT_FILES

_READ = {ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *TEXT_FILES}  # and not a trainer's logs or state, which keep changing
# What rsync, browsers and cloud tools call a file until it is whole.
_UNFINISHED = re.compile(
    r"\..*\.(safetensors|bin|json)\.\w+|.*\.(safetensors|bin|json)\.(\w{8}|.*(part|partial|tmp|crdownload))"
)
_SHARD = re.compile(r"\w+-\d+-of-\d+\.(safetensors|bin)")
_STALLED = 30  # seconds, after which a copy counts as given up


class _Stamp(NamedTuple):
    files: str
    being_copied: bool = False


@dataclass(frozen=True)
class Sighting:
    source: Source
    stamps: tuple[str, ...]  # of all the local files that its model is made of
    being_copied: bool = field(compare=False)
    base: str = field(compare=False)  # as it is named
    has_scale: bool = field(compare=False)


@dataclass(frozen=True)
class Survey:
    found: dict[str, Sighting]  # by name
    passed_over: set[str]  # what else looks like a model, and why it is not one


class Surveyor:
    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._manifests: dict[str, tuple[str, Manifest | None]] = {}  # by path: its stamp, and its last good content
        self._needs: dict[str, tuple[str, str | None, list[str]]] = {}  # by folder: its stamp, its base, its experts

    def survey(self, fixed: dict[str, Source], added: dict[str, Source], current: Collection[Source]) -> Survey:
        """Of two sources with one name, the API's wins, then the command line's, then the `current` one."""
        listed, passed_over = [], set()
        for source in scan(self._directory, self._manifest) if self._directory else []:
            # A folder that has lost its config for a moment is being replaced, not removed.
            if source in current or source.is_manifest or holds_model(Path(source.reference)):
                listed.append(source)
            elif not may_be_filling(Path(source.reference)):
                passed_over.add(why_no_model(Path(source.reference)))
        listed.sort(key=lambda source: (source in current, source.is_manifest))
        sources = {source.name: source for source in listed} | fixed
        losers = (source for source in listed if sources[source.name] != source)
        passed_over |= {f"{source.reference}: two models are called {source.name!r}. Rename one." for source in losers}
        sources |= {name: source for name, source in added.items() if os.path.exists(source.reference)}  # noqa: PTH110
        stamps: dict[str, _Stamp] = {}
        return Survey({name: self.sight(source, stamps) for name, source in sources.items()}, passed_over)

    def sight(self, source: Source, known: dict[str, _Stamp] | None = None) -> Sighting:
        stamps = {} if known is None else known

        def stamp(reference: str) -> _Stamp:
            if reference not in stamps:
                stamps[reference] = _stamp(reference)
            return stamps[reference]

        manifest = (source.is_manifest and self._manifest(source)) or Manifest(model=source.reference)
        folder = manifest.adapter or manifest.model or ""
        base, experts = self._named_by(folder, stamp(folder).files)
        base = manifest.model if manifest.adapter and manifest.model else base
        own = [
            stamp(reference) for reference in (source.reference, folder, base, manifest.template, *experts) if reference
        ]
        is_copying = any(each.being_copied for each in own)
        return Sighting(source, tuple(each.files for each in own), is_copying, base or folder, bool(manifest.scale))

    def _manifest(self, source: Source) -> Manifest | None:
        """While it is broken, what it said before; so the folders that it named stay its own."""
        before, manifest = self._manifests.get(source.reference, ("", None))
        if before != (now := _stamp(source.reference).files):
            with contextlib.suppress(LoadError):
                manifest = source.read().manifest
            self._manifests[source.reference] = now, manifest
        return manifest

    def _named_by(self, folder: str, stamp: str) -> tuple[str | None, list[str]]:
        before, base, experts = self._needs.get(folder, ("", None, []))
        if before != stamp:
            with contextlib.suppress(LoadError):
                config = read_json(Path(folder, ADAPTER_CONFIG))
                base, experts = base_reference(config), list(map(str, experts_of(Path(folder), config)))
            self._needs[folder] = stamp, base, experts
        return base, experts


def _stamp(reference: str) -> _Stamp:
    """Empty for a hub id."""
    if not os.path.isabs(reference):  # noqa: PTH117 (pathlib would be most of a survey's time)
        return _Stamp("")
    try:
        names = sorted(os.listdir(reference))  # noqa: PTH208
    except (OSError, ValueError):
        return _Stamp(stamp_of([reference]))
    stamp = stamp_of(f"{reference}/{name}" for name in names if name in _READ or is_model_file(name))
    stamp += model_stamp(Path(reference)) if MODULES in names else ""
    # Between two files of one copy, what has arrived lies still, and would load: as a mixture of two versions.
    unfinished = _ages(reference, filter(_UNFINISHED.fullmatch, names))
    shards = _ages(reference, filter(_SHARD.fullmatch, names))
    busy = min(unfinished, default=math.inf) < _STALLED or (shards and min(shards) < _STALLED < max(shards))
    return _Stamp(stamp, bool(busy))


def _ages(folder: str, names: Iterable[str]) -> list[float]:
    with contextlib.suppress(OSError):
        return [abs(time.time() - Path(folder, name).stat().st_ctime) for name in names]
    return [0]  # one has just been renamed
