"""A hub id to a local folder. Only the files that serving needs are downloaded."""

import logging
import os
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from gateway.core.errors import LoadError, one_line
from gateway.core.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, MODEL_WEIGHTS, first_file, read_json

log = logging.getLogger(__name__)

_SMALL_FILES = (".json", ".jinja", ".model", ".tiktoken", "merges.txt", "vocab.txt", ".py")


def fetch(reference: str, revision: str | None = None) -> Path:
    """`reference` is an absolute path or a hub id."""
    if not Path(reference).is_absolute():
        return _download(reference, revision or "main")
    folder = Path(reference)
    if os.path.isfile(folder):  # noqa: PTH113 (no error on a long name)
        raise LoadError(f"{folder} is a file. Name the folder that save_pretrained() wrote, or a .toml manifest.")
    if not os.path.isdir(folder):  # noqa: PTH112
        raise LoadError(f"the folder {folder} does not exist.")
    if not first_file(folder, (CONFIG, ADAPTER_CONFIG)):
        inner = sorted(path.parent for name in (CONFIG, ADAPTER_CONFIG) for path in folder.glob(f"*/{name}"))
        fix = f"Did you mean {inner[-1]}?" if inner else "Name the folder that save_pretrained() wrote."
        raise LoadError(f"{folder} has no {CONFIG} and no {ADAPTER_CONFIG}. {fix}")
    return folder.resolve()


def _download(repo: str, revision: str) -> Path:
    try:
        return _download_files(repo, revision)
    except LoadError:
        raise
    except errors.HFValidationError:
        raise LoadError(f"{repo!r} is neither a folder here nor a model id such as owner/name.") from None
    except Exception as error:
        for name in (CONFIG, ADAPTER_CONFIG):
            cached = hub.try_to_load_from_cache(repo, name, revision=revision)
            if isinstance(cached, str) and first_file(Path(cached).parent, MODEL_WEIGHTS + ADAPTER_WEIGHTS):
                log.info("using the cached copy of %s, for the Hub didn't give it", repo)
                return Path(cached).parent
        raise LoadError(_explain(repo, error)) from None


def _download_files(repo: str, revision: str) -> Path:
    listed = hub.model_info(repo, revision=revision, timeout=30).siblings or []
    names = sorted(file.rfilename for file in listed if "/" not in file.rfilename)
    layouts = [
        (config, file)
        for config, files in ((CONFIG, MODEL_WEIGHTS), (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
        for file in files
    ]
    config, weights = next((pair for pair in layouts if set(pair) <= set(names)), (None, None))
    if config is None or weights is None:
        raise LoadError(f"{repo} has no transformers checkpoint and no PEFT adapter. GGUF and ONNX are not supported.")
    folder = Path(hub.hf_hub_download(repo, config, revision=revision)).parent

    def get(name: str) -> None:
        if not (folder / name).is_file():
            if not name.endswith(_SMALL_FILES):
                log.info("downloading %s of %s", name, repo)
            hub.hf_hub_download(repo, name, revision=folder.name)  # the same commit

    for name in names:
        if name.endswith(_SMALL_FILES) and name not in MODEL_WEIGHTS:
            get(name)
    get(weights)
    if weights.endswith(".json"):
        for shard in sorted(set(read_json(folder / weights).get("weight_map", {}).values())):
            get(shard)
    return folder


def _explain(repo: str, error: BaseException) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its licence at https://huggingface.co/{repo} and set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no such revision on the Hub. Name the base with model = … in a manifest."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo} is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or name a local folder."
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return f"{repo} is not a folder here, and the Hub has no such model for you. Check the name, or set HF_TOKEN."
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _explain(repo, error.__cause__)
    return f"can't download {repo}: {one_line(error)}. Check the network and the disk, or name a local folder."
