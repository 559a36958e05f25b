"""One servable name: its text handling, its defaults, and the engine and adapter behind it."""

import logging
import time
from dataclasses import dataclass, field
from pathlib import Path

from gateway.config.generation import read_generation_config
from gateway.config.manifest import BUILT_IN_TEMPLATES
from gateway.core.calls import Options
from gateway.core.errors import LoadError
from gateway.core.files import first_file, read_json, read_text
from gateway.core.specs import ModelInfo
from gateway.service.engine_process import EngineProcess
from gateway.service.plan import Plan, digest_of
from gateway.text.template import ChatTemplate
from gateway.text.tokenizer import SETTINGS_FILES, VOCABULARY_FILES, Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextSetup:
    tokenizer: Tokenizer
    template: ChatTemplate
    eos_ids: frozenset[int]
    defaults: Options


@dataclass(frozen=True)
class ServedModel:
    plan: Plan
    text: TextSetup
    engine: EngineProcess
    info: ModelInfo
    context_length: int
    cache_tokens: int
    graphs: bool
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset(token for token in self.text.eos_ids if 0 <= token < self.info.vocab_size)


def load_text(plans: list[Plan]) -> list[TextSetup]:
    tokenizers: dict[str, Tokenizer] = {}  # by content, for a trainer saves the same one beside every adapter
    setups = []
    for plan in plans:
        folders = [Path(spec.path) for spec in (plan.base, plan.adapter) if spec]
        own = folders[-1] if first_file(folders[-1], VOCABULARY_FILES) else folders[0]
        files = [own / name for name in VOCABULARY_FILES + SETTINGS_FILES if (own / name).is_file()]
        key = plan.base.path + digest_of(files)
        if key not in tokenizers:
            tokenizers[key] = Tokenizer(own, plan.base.trust_remote_code)
        tokenizer = tokenizers[key]
        template, generation = _template(plan, tokenizer, folders), read_generation_config(folders)
        own_ids = {token for token in (tokenizer.hf.eos_token_id, template.end_of_turn) if token is not None}
        defaults = plan.manifest.defaults.over(generation.options)
        setups.append(TextSetup(tokenizer, template, generation.eos_ids | own_ids, defaults))
    return setups


def _template(plan: Plan, tokenizer: Tokenizer, folders: list[Path]) -> ChatTemplate:
    chosen, system = plan.manifest.template, plan.manifest.system
    if chosen and chosen not in BUILT_IN_TEMPLATES and not Path(chosen).is_file():
        built_in = " and ".join(BUILT_IN_TEMPLATES)
        raise LoadError(f"the template of {plan.name}, {chosen}, is not a file. The built-in ones are {built_in}.")
    if chosen:
        return ChatTemplate(
            tokenizer, chosen, None if chosen in BUILT_IN_TEMPLATES else read_text(Path(chosen)), system
        )
    for folder in reversed(folders):
        if source := _saved_template(folder):
            return ChatTemplate(tokenizer, "the adapter's" if folder != folders[0] else "the model's", source, system)
    log.warning(
        '%s has no chat template, so chats use "plain". To choose one, set `template` in a manifest.', plan.name
    )
    return ChatTemplate(tokenizer, "plain", None, system)


def _saved_template(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path)
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        saved = read_json(path).get("chat_template") if path.is_file() else None
        if isinstance(saved, list):
            saved = next((entry["template"] for entry in saved if entry.get("name") == "default"), None)
        if saved:
            return str(saved)
    return None
