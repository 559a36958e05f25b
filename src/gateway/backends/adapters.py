"""What is the same for every backend's adapters: files that change underfoot, and many of one make."""

import hashlib
from pathlib import Path

from gateway.core.adapter_config import adapter_files
from gateway.core.errors import LoadError
from gateway.core.files import read_json, stamp_of
from gateway.core.specs import AdapterInfo, AdapterSpec
from gateway.engine.runner import AdapterLoader, LoadedAdapter

_LONGEST_HEADER = 100 << 20
_KEPT_MAKES = 256


class CheckedLoader:
    def __init__(self, loader: AdapterLoader) -> None:
        self._loader = loader
        self._makes: dict[bytes, AdapterInfo] = {}

    def inspect(self, spec: AdapterSpec) -> AdapterInfo:
        """Adapters that differ only in their values are inspected once: a directory may hold thousands."""
        make = _make_of(spec)
        info = self._makes.get(make) or self._loader.inspect(spec)
        if len(self._makes) < _KEPT_MAKES:
            self._makes[make] = info
        return info

    def load(self, spec: AdapterSpec) -> LoadedAdapter:
        adapter = self._loader.load(spec)
        if stamp_of(adapter_files(Path(spec.path))) != spec.stamp:
            raise LoadError(f"the files in {spec.path} changed while they were read. Try again.")
        return adapter


def _make_of(spec: AdapterSpec) -> bytes:
    """A hash of all that an inspection looks at."""
    files = adapter_files(Path(spec.path))
    make = hashlib.sha256()
    for config, weights in zip(files[::2], files[1::2], strict=True):
        raw = read_json(config)
        if isinstance(targets := raw.get("target_modules"), list):
            raw["target_modules"] = sorted(map(str, targets))  # PEFT saves a set
        with weights.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            known = weights.suffix == ".safetensors" and length < _LONGEST_HEADER
            make.update(repr([spec.tokens, raw, weights.stat().st_size]).encode())
            make.update(file.read(length) if known else repr(spec).encode())
    return make.digest()
