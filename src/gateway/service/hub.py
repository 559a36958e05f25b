"""A hub id to a local folder. Only the files that serving needs are downloaded."""

import logging
import os
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from gateway.config.discovery import holds_model, why_no_model
from gateway.core.errors import LoadError, one_line
from gateway.core.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    MODEL_WEIGHTS,
    MODULES,
    first_file,
    is_module,
    read_json,
)

log = logging.getLogger(__name__)

_SMALL_FILES = (".json", ".jinja", ".model", ".tiktoken", "merges.txt", "vocab.txt", ".py")


def fetch(reference: str) -> Path:
    """`reference` is an absolute path, or owner/name[/subfolder][@revision]."""
    if not Path(reference).is_absolute():
        return _download(reference)
    folder = Path(reference)
    if os.path.isfile(folder):  # noqa: PTH113 (no error on a long name)
        raise LoadError(f"{folder} is a file. Name the folder that save_pretrained() wrote, or a .toml manifest.")
    if not os.path.isdir(folder):  # noqa: PTH112
        raise LoadError(f"the folder {folder} does not exist.")
    if not holds_model(folder):
        raise LoadError(f"can't serve {why_no_model(folder)}")
    return folder.resolve()


def _download(reference: str) -> Path:
    place, _, revision = reference.partition("@")
    parts, revision = place.split("/"), revision or "main"
    repo, prefix = "/".join(parts[:2]), "".join(f"{part}/" for part in parts[2:])
    try:
        return _download_files(repo, prefix, revision)
    except LoadError:
        raise
    except errors.HFValidationError:
        raise LoadError(f"{reference!r} is neither a folder here nor a model id such as owner/name.") from None
    except Exception as error:
        for name in (CONFIG, ADAPTER_CONFIG, MODULES):
            cached = hub.try_to_load_from_cache(repo, prefix + name, revision=revision)
            if isinstance(cached, str) and _has_weights(Path(cached).parent):
                log.info("using the cached copy of %s, for the Hub didn't give it", reference)
                return Path(cached).parent
        raise LoadError(_explain(repo, revision, error)) from None


def _has_weights(folder: Path) -> bool:
    modules = (own for own in folder.iterdir() if is_module(own.name))
    return any(first_file(own, MODEL_WEIGHTS + ADAPTER_WEIGHTS) for own in (folder, *modules))


def _download_files(repo: str, prefix: str, revision: str) -> Path:
    listed = [file.rfilename for file in hub.model_info(repo, revision=revision, timeout=30).siblings or []]
    inside = sorted(name.removeprefix(prefix) for name in listed if name.startswith(prefix))
    layouts = [(CONFIG, MODEL_WEIGHTS), (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    config = next((config for config, files in layouts if config in inside and set(files) & set(inside)), None)
    if config is None and MODULES not in inside:
        found = [f"{repo}/{Path(name).parent}" for name in listed if name.endswith(f"/{ADAPTER_CONFIG}")]
        fix = f"Name a subfolder, such as {found[-1]}." if found else "GGUF and ONNX are not supported."
        raise LoadError(f"{repo}/{prefix}".rstrip("/") + f" has no transformers checkpoint and no PEFT adapter. {fix}")
    first = Path(hub.hf_hub_download(repo, prefix + (config or MODULES), revision=revision))
    folder, commit = first.parent, first.parents[prefix.count("/")].name

    def get(name: str) -> None:
        if not (folder / name).is_file():
            if not name.endswith(_SMALL_FILES):
                log.info("downloading %s of %s", prefix + name, repo)
            hub.hf_hub_download(repo, prefix + name, revision=commit)

    def get_folder(own: Path, choices: tuple[str, ...]) -> None:
        names = {Path(name).name: name for name in inside if Path(name).parent == own}
        for short, name in names.items():
            if short.endswith(_SMALL_FILES) and short not in MODEL_WEIGHTS:
                get(name)
        if weights := next((names[choice] for choice in choices if choice in names), None):
            get(weights)
            shards = read_json(folder / weights).get("weight_map", {}) if weights.endswith(".json") else {}
            for shard in sorted(set(shards.values())):
                get(str(own / shard))

    get_folder(Path(), ADAPTER_WEIGHTS if config == ADAPTER_CONFIG else MODEL_WEIGHTS)
    for module in {Path(name).parent for name in inside if MODULES in inside and is_module(Path(name).parent.name)}:
        get_folder(module, MODEL_WEIGHTS)
    return folder


def _explain(repo: str, revision: str, error: BaseException) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its licence at https://huggingface.co/{repo} and set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r} on the Hub. Name a branch, a tag or a commit."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo} is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or name a local folder."
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return f"{repo} is not a folder here, and the Hub has no such model for you. Check the name, or set HF_TOKEN."
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _explain(repo, revision, error.__cause__)
    return f"can't download {repo}: {one_line(error)}. Check the network and the disk, or name a local folder."
