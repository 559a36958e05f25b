"""From what the user named to what must be loaded: local folders, bases and adapters."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gateway.config.discovery import Named, default_name, discover
from gateway.config.manifest import Manifest, locate
from gateway.config.settings import Settings, check_device
from gateway.core.errors import LoadError
from gateway.core.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, first_file, is_adapter, read_json
from gateway.core.specs import AdapterSpec, BaseSpec
from gateway.service import hub

Fetch = Callable[[str, str | None], Path]


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    manifest: Manifest  # with the command line's defaults filled in
    base_name: str
    base: BaseSpec
    adapter: AdapterSpec | None = None
    implied: bool = False  # an adapter's bare base, which the user didn't name

    @property
    def names(self) -> list[str]:
        return [self.name, *self.manifest.aliases]


def make_plans(settings: Settings) -> list[Plan]:
    """May download."""
    named = discover(settings)
    _check_names(named)
    fetch = functools.cache(hub.fetch)
    plans = [_plan(entry, settings, fetch) for entry in named]
    folders: dict[str, set[str]] = {}
    for plan in plans:
        folders.setdefault(plan.base_name, set()).add(plan.base.path)
    # Bases such as runA/merged and runB/merged go by their whole paths.
    plans = [
        dataclasses.replace(plan, base_name=plan.base.path) if len(folders[plan.base_name]) > 1 else plan
        for plan in plans
    ]
    # Where adapters load one base in several ways, the bare base is the one nearest to the command line's.
    for plan in sorted(plans, key=lambda plan: (plan.base.backend != "auto", plan.base.quantize != settings.quantize)):
        if plan.adapter and not any(plan.base_name in other.names for other in plans):
            manifest = Manifest(context_length=settings.context_length)
            plans.append(
                Plan(name=plan.base_name, manifest=manifest, base_name=plan.base_name, base=plan.base, implied=True)
            )
    return plans


def digest_of(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise LoadError(f"can't read {path}: {error.strerror}.") from None
    return digest.hexdigest()


def _check_names(named: list[Named]) -> None:
    seen: set[str] = set()
    for entry in named:
        for name in dict.fromkeys([entry.name, *entry.manifest.aliases]):
            if name in seen:
                raise LoadError(f"two models are called {name!r}. Rename one: NAME=MODEL, its file, or its aliases.")
            seen.add(name)
    if len(defaults := [entry.name for entry in named if entry.manifest.default]) > 1:
        raise LoadError(f"only one manifest may have default = true, but {' and '.join(defaults)} do.")


def _plan(entry: Named, settings: Settings, fetch: Fetch) -> Plan:
    manifest = entry.manifest
    model, adapter = manifest.model, manifest.adapter
    if model and not adapter and is_adapter(fetch(model, None)):
        model, adapter = None, model
    adapter_spec = _adapter(fetch(adapter, None)) if adapter else None
    if model:
        folder = fetch(model, None)
    else:
        assert adapter_spec
        model, folder = _own_base(Path(adapter_spec.path), fetch)
    if is_adapter(folder):
        raise LoadError(f'the base of {entry.name}, {model}, is itself an adapter. Name a whole model as model = "…".')

    quantize = manifest.quantize or settings.quantize
    quantize = None if quantize == "none" else quantize
    base = BaseSpec(
        path=str(folder),
        device=check_device(manifest.device or settings.device),
        dtype=manifest.dtype or settings.dtype,
        quantize=quantize,
        double_quant=manifest.double_quant or not quantize,
        backend=manifest.backend,
        trust_remote_code=settings.trust_remote_code
        if manifest.trust_remote_code is None
        else manifest.trust_remote_code,
    )
    manifest = replace(manifest, context_length=manifest.context_length or settings.context_length)
    return Plan(name=entry.name, manifest=manifest, base_name=default_name(model), base=base, adapter=adapter_spec)


def _adapter(folder: Path) -> AdapterSpec:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise LoadError(f'{folder} has no {ADAPTER_CONFIG}. If it is a whole model, name it as model = "…".')
    if not (weights := first_file(folder, ADAPTER_WEIGHTS)):
        raise LoadError(f"{folder} has an {ADAPTER_CONFIG}, but no {' and no '.join(ADAPTER_WEIGHTS)}. Copy it again.")
    return AdapterSpec(str(folder), digest_of([folder / ADAPTER_CONFIG, weights]))


def _own_base(adapter: Path, fetch: Fetch) -> tuple[str, Path]:
    config = read_json(adapter / ADAPTER_CONFIG)
    fix = f'Name its base in a manifest: adapter = "{adapter}" and model = "owner/name" (or a folder).'
    reference = config.get("base_model_name_or_path")
    if not reference or not isinstance(reference, str):
        raise LoadError(f"the adapter {adapter} doesn't say what it was trained on. {fix}")
    reference = locate(reference, Path.cwd())
    try:
        return reference, fetch(reference, config.get("revision"))
    except LoadError as error:
        raise LoadError(f"can't get the base of the adapter {adapter.name}: {error} {fix}") from None
