"""One look at the files of every model, quick enough to take again and again. It reads only configs that changed."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from gateway.config.discovery import Source, holds_model, scan
from gateway.config.manifest import Manifest
from gateway.core.adapter_config import experts_of
from gateway.core.errors import LoadError
from gateway.core.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_model_file, read_json, stamp_of
from gateway.service.plan import base_reference
from gateway.service.text_setup import TEXT_FILES

_READ = {ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *TEXT_FILES}  # and not a trainer's logs or state, which keep changing


@dataclass(frozen=True)
class Sighting:
    source: Source
    stamps: tuple[str, ...]  # of all the local files that its model is made of


class Surveyor:
    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._manifests: dict[str, tuple[str, Manifest | None]] = {}  # by path: its stamp, and its last good content
        self._needs: dict[str, tuple[str, str | None, list[str]]] = {}  # by folder: its stamp, its base, its experts

    def survey(
        self, fixed: dict[str, Source], added: dict[str, Source], current: Collection[Source]
    ) -> dict[str, Sighting]:
        """By name. Of two sources with one name, the API's wins, then the command line's, then the `current` one."""
        listed = scan(self._directory, self._manifest) if self._directory else []
        # A folder that has lost its config for a moment is being replaced, not removed.
        listed = [each for each in listed if each in current or each.is_manifest or holds_model(Path(each.reference))]
        listed.sort(key=lambda source: (source in current, source.is_manifest))
        sources = {source.name: source for source in listed} | fixed
        sources |= {name: source for name, source in added.items() if os.path.exists(source.reference)}  # noqa: PTH110
        stamps: dict[str, str] = {}
        return {name: self.sight(source, stamps) for name, source in sources.items()}

    def sight(self, source: Source, known: dict[str, str] | None = None) -> Sighting:
        stamps = {} if known is None else known

        def stamp(reference: str) -> str:
            if reference not in stamps:
                stamps[reference] = _stamp(reference)
            return stamps[reference]

        manifest = (source.is_manifest and self._manifest(source)) or Manifest(model=source.reference)
        folder = manifest.adapter or manifest.model or ""
        base, experts = self._named_by(folder, stamp(folder))
        base = manifest.model if manifest.adapter and manifest.model else base
        references = (source.reference, folder, base, manifest.template, *experts)
        return Sighting(source, tuple(stamp(reference) for reference in references if reference))

    def _manifest(self, source: Source) -> Manifest | None:
        """While it is broken, what it said before; so the folders that it named stay its own."""
        before, manifest = self._manifests.get(source.reference, ("", None))
        if before != (now := _stamp(source.reference)):
            with contextlib.suppress(LoadError):
                manifest = source.read().manifest
            self._manifests[source.reference] = now, manifest
        return manifest

    def _named_by(self, folder: str, stamp: str) -> tuple[str | None, list[str]]:
        before, base, experts = self._needs.get(folder, ("", None, []))
        if before != stamp:
            with contextlib.suppress(LoadError):
                config = read_json(Path(folder, ADAPTER_CONFIG))
                base, experts = (
                    base_reference(config),
                    list(map(str, experts_of(Path(folder), config))),
                )
            self._needs[folder] = stamp, base, experts
        return base, experts


def _stamp(reference: str) -> str:
    """Empty for a hub id."""
    if not os.path.isabs(reference):  # noqa: PTH117 (pathlib would be most of a survey's time)
        return ""
    try:
        names = sorted(name for name in os.listdir(reference) if name in _READ or is_model_file(name))  # noqa: PTH208
    except (OSError, ValueError):
        return stamp_of([reference])
    return stamp_of(f"{reference}/{name}" for name in names)
