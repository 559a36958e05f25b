"""The models that the user has named: on the command line, or by putting them in the adapters directory."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from gateway.config.manifest import Manifest, locate, read_manifest
from gateway.config.settings import DEFAULT_MODEL, Settings
from gateway.core.errors import LoadError
from gateway.core.files import ADAPTER_CONFIG, CONFIG, first_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Named:
    name: str
    manifest: Manifest  # a folder or a hub id is given as `model`, even if it turns out to be an adapter


def discover(settings: Settings) -> list[Named]:
    found = [_from_argument(argument) for argument in settings.models]
    if settings.adapters is not None:
        if not settings.adapters.is_dir():
            raise LoadError(f"the adapters directory {settings.adapters} does not exist.")
        found += _scan(settings.adapters)
        if not found:
            raise LoadError(f"{settings.adapters} holds no manifest and no PEFT folder. Add one, or name a model.")
    elif not found and Path("adapters").is_dir():
        found = _scan(Path("adapters"))
    return found or [Named(DEFAULT_MODEL, Manifest(model=DEFAULT_MODEL))]


def default_name(reference: str) -> str:
    return Path(reference).name if Path(reference).is_absolute() else reference


def _is_manifest(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def _from_argument(argument: str) -> Named:
    name, separator, reference = argument.partition("=")
    if not separator or os.path.exists(argument):  # noqa: PTH110 (folders such as lr=1e-4 are common)
        name, reference = "", argument
    if not reference:
        raise LoadError(f"{argument!r} names no model. Write MODEL or NAME=MODEL.")
    if _is_manifest(path := Path(reference)):
        return Named(name or path.stem, read_manifest(path.expanduser()))
    located = locate(reference, Path.cwd())
    return Named(name or default_name(located), Manifest(model=located))


def _scan(directory: Path) -> list[Named]:
    if first_file(directory, (ADAPTER_CONFIG, CONFIG)):
        raise LoadError(f"{directory} is itself a model. Name it as a MODEL, or give --adapters the folder above it.")
    paths = sorted(path for path in directory.iterdir() if not path.name.startswith(".") and path.name != "examples")
    found = [Named(path.stem, read_manifest(path)) for path in paths if _is_manifest(path)]
    # A folder that a manifest points into is served as the manifest says, and not a second time.
    used = [Path(ref).resolve() for entry in found for ref in (entry.manifest.model, entry.manifest.adapter) if ref]
    for folder in paths:
        if not folder.is_dir() or any(path.is_relative_to(folder.resolve()) for path in used):
            continue
        if first_file(folder, (ADAPTER_CONFIG, CONFIG)):
            found.append(Named(folder.name, Manifest(model=str(folder.absolute()))))
        else:
            log.warning("skipping %s: it has no %s and no %s", folder, ADAPTER_CONFIG, CONFIG)
    return found
