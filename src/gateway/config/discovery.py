"""The models that the user has named: on the command line, or by putting them in the adapters directory."""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gateway.config.manifest import Manifest, locate, read_manifest
from gateway.config.settings import DEFAULT_EMBEDDING_MODEL, DEFAULT_MODEL, Settings
from gateway.core.errors import LoadError
from gateway.core.files import ADAPTER_CONFIG, CONFIG, MODULES, first_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Named:
    name: str
    manifest: Manifest  # a folder or a hub id is given as `model`, even if it turns out to be an adapter
    implied: bool = False  # a default model, which the user didn't name


@dataclass(frozen=True)
class Source:
    name: str
    reference: str  # a manifest's path, a folder's, or a hub id

    @property
    def is_manifest(self) -> bool:
        return self.reference.lower().endswith(".toml")

    def read(self) -> Named:
        return Named(
            self.name, read_manifest(Path(self.reference)) if self.is_manifest else Manifest(model=self.reference)
        )


def discover(settings: Settings) -> list[Named]:
    sources = from_arguments(settings)
    if directory := adapters_directory(settings):
        if settings.adapters and not directory.is_dir():
            raise LoadError(f"the adapters directory {settings.adapters} does not exist.")
        if first_file(directory, (ADAPTER_CONFIG, CONFIG)):
            raise LoadError(
                f"{directory} is itself a model. Name it as a MODEL, or give --adapters the folder above it."
            )
        for source in scan(directory, lambda source: source.read().manifest):
            if source.is_manifest or holds_model(Path(source.reference)):
                sources.append(source)
            else:
                log.warning("skipping %s", why_no_model(Path(source.reference)))
    if not sources and not settings.adapters:
        return [Named(name, Manifest(model=name), implied=True) for name in (DEFAULT_MODEL, DEFAULT_EMBEDDING_MODEL)]
    return [source.read() for source in sources]


def adapters_directory(settings: Settings) -> Path | None:
    return (
        settings.adapters.absolute() if settings.adapters else None if settings.models else Path("adapters").absolute()
    )


def from_arguments(settings: Settings) -> list[Source]:
    return [_from_argument(argument) for argument in settings.models]


def scan(directory: Path, read: Callable[[Source], Manifest | None]) -> list[Source]:
    """Its manifests, and its folders. One that a manifest points into is served as that says, and not a second time."""
    if not directory.is_dir():
        return []
    with os.scandir(directory) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".") and entry.name != "examples"]
    entries.sort(key=lambda entry: entry.name)
    found = [Source(Path(entry.name).stem, entry.path) for entry in entries if entry.name.lower().endswith(".toml")]
    references = [ref for source in found if (own := read(source)) for ref in (own.model, own.adapter) if ref]
    paths = [path for ref in references for path in (Path(ref), Path(os.path.realpath(ref)))]
    used = {folder for path in paths for folder in (path, *path.parents)}
    # A link is a name of its own, unless a manifest's path goes through it.
    homes = {Path(os.path.normpath(directory)), directory.resolve()}
    folders = (
        entry
        for entry in entries
        if os.path.isdir(entry) and not (used and any(home / entry.name in used for home in homes))
    )
    return found + [Source(entry.name, entry.path) for entry in folders if not entry.name.lower().endswith(".toml")]


def holds_model(folder: Path) -> bool:
    """False for one that can't be read, such as lost+found."""
    return any(os.path.isfile(folder / name) for name in (ADAPTER_CONFIG, CONFIG, MODULES))


def why_no_model(folder: Path) -> str:
    if not _is_readable(folder):
        return f"{folder}: this user may not read it. Check its owner and its permissions."
    last = _last_model_inside(folder)
    fix = f"Did you mean {last}?" if last else "Name the folder that save_pretrained() wrote."
    return f"{folder}: it has no {CONFIG} and no {ADAPTER_CONFIG}. {fix}"


def may_be_filling(folder: Path) -> bool:
    """For one that holds no model: whether a copy that is under way could explain it."""
    return _is_readable(folder) and not _last_model_inside(folder)


def default_name(reference: str) -> str:
    return Path(reference).name if Path(reference).is_absolute() else reference


def _is_readable(folder: Path) -> bool:
    return os.access(folder, os.R_OK | os.X_OK)


def _last_model_inside(folder: Path) -> Path | None:
    """Of a trainer's checkpoints, checkpoint-1000 comes after checkpoint-500."""
    inner = filter(holds_model, folder.glob("*"))
    return max(inner, key=lambda path: ([*map(int, re.findall(r"\d+", path.name))], path.name), default=None)


def _from_argument(argument: str) -> Source:
    name, separator, reference = argument.partition("=")
    if not separator or os.path.exists(argument):  # folders such as lr=1e-4 are common
        name, reference = "", argument
    if not reference:
        raise LoadError(f"{argument!r} names no model. Write MODEL or NAME=MODEL.")
    if reference.lower().endswith(".toml"):
        return Source(name or Path(reference).stem, str(Path(reference).expanduser().absolute()))
    located = locate(reference, Path.cwd())
    return Source(name or default_name(located), located)
