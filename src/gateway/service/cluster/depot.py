"""The front process's files, which replicas fetch by their content's digest."""

import asyncio
import contextlib
import os
from collections import OrderedDict
from collections.abc import AsyncIterator
from pathlib import Path

from gateway.core.adapter_config import adapter_files
from gateway.core.errors import LoadError
from gateway.core.files import file_digest, model_files, model_stamp
from gateway.core.specs import AdapterSpec, BaseSpec
from gateway.service.adapter_store import is_intact
from gateway.service.background import in_background
from gateway.service.cluster.messages import Bundle, File

_CHUNK = 1 << 20
_REMEMBERED = 8192  # bundles


class Depot:
    def __init__(self) -> None:
        self._bundles: OrderedDict[AdapterSpec | BaseSpec, asyncio.Task[Bundle]] = OrderedDict()
        self._offered: dict[str, list[Path]] = {}  # a file may have several copies, and each may soon be gone

    @contextlib.asynccontextmanager
    async def offer(self, spec: AdapterSpec | BaseSpec) -> AsyncIterator[Bundle]:
        """Raises LoadError if the files can't be read, or are no longer those of `spec`."""
        bundle, root = await self._bundle(spec), Path(spec.path).parent
        for file in bundle.files:
            self._offered.setdefault(file.digest, []).append(root / file.name)
        try:
            yield bundle
        finally:
            for file in bundle.files:
                self._offered[file.digest].remove(root / file.name)
                if not self._offered[file.digest]:
                    del self._offered[file.digest]

    async def send(self, digest: str, writer: asyncio.StreamWriter) -> None:
        """Nothing, unless it is on offer. The receiver checks what it gets."""
        if digest in self._offered:
            with self._offered[digest][-1].open("rb") as file:
                while not writer.is_closing() and (chunk := await asyncio.to_thread(file.read, _CHUNK)):
                    writer.write(chunk)
                    await writer.drain()

    async def _bundle(self, spec: AdapterSpec | BaseSpec) -> Bundle:
        if spec not in self._bundles:
            self._bundles[spec] = asyncio.create_task(in_background(lambda: _describe(spec)))
            if len(self._bundles) > _REMEMBERED:
                self._bundles.popitem(last=False)
        self._bundles.move_to_end(spec)
        try:
            return await asyncio.shield(self._bundles[spec])
        except LoadError:
            self._bundles.pop(spec, None)
            raise


def _describe(spec: AdapterSpec | BaseSpec) -> Bundle:
    folder, files = Path(spec.path), []
    try:
        for path in adapter_files(folder) if isinstance(spec, AdapterSpec) else model_files(folder):
            if (name := os.path.relpath(path, folder.parent)).startswith("../"):
                raise LoadError(f"{path} lies outside the model's folder, so it can't be sent to a replica. Move it.")
            files.append(File(name, path.stat().st_size, file_digest(path).hex()))
        if is_intact(spec) if isinstance(spec, AdapterSpec) else model_stamp(folder) == spec.stamp:
            return Bundle(folder.name, tuple(files))
    except OSError as error:
        raise LoadError(f"can't read {folder}: {error.strerror}.") from None
    raise LoadError(f"the files in {folder} have changed since they were checked.")
