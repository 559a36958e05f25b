"""An adapter_config.json, read raw: PEFT drops the keys that it doesn't know, and we must not."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

from peft import LoraConfig

from gateway.core.errors import LoadError, one_line
from gateway.core.files import ADAPTER_CONFIG, read_json

_IMPLEMENTED = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
}
# These matter only in training, or only together with a key that is refused.
_INERT = {
    *("peft_version", "base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "lora_dropout"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying", "merge_weights"),
    *("unsloth_fixed", "unsloth_version"),
}
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others change the base's weights
}
# PEFT applies these to one adapter without touching the base that others share.
FALLBACK_ONLY = frozenset({"use_dora", "modules_to_save"})


def read_lora_config(folder: Path, also: Collection[str] = ()) -> Any:
    """PEFT's `LoraConfig`, if we implement all that the file sets, or it is among the keys in `also`."""
    path = folder / ADAPTER_CONFIG
    raw = read_json(path)
    for key, value in sorted(raw.items(), key=lambda item: item[0] != "peft_type"):
        if not value or key in _IMPLEMENTED or key in _INERT or key in also or value in _ALLOWED_VALUES.get(key, ()):
            continue
        fix = "Merge the adapter into its base with PEFT, and serve the result."
        if key in FALLBACK_ONLY:
            fix = 'Serve it from a manifest with backend = "transformers", or merge it into its base.'
        raise LoadError(f"{path} sets {key} = {value!r}, which is not supported. {fix}")
    if not raw.get("target_modules"):
        raise LoadError(f"{path} has no target_modules. Save the adapter again with PEFT.")
    known = {field.name for field in dataclasses.fields(LoraConfig)} & {*_IMPLEMENTED, *also, "ensure_weight_tying"}
    settings = {key: raw[key] for key in known if raw.get(key) is not None}
    for key, kind in (("r", "a number"), ("lora_alpha", "a number"), ("use_rslora", "true or false")):
        if isinstance(settings.get(key), str | list | dict):
            raise LoadError(f"{path} sets {key} = {settings[key]!r}, which must be {kind}.")
    try:
        return LoraConfig(**settings, task_type="CAUSAL_LM", inference_mode=True)
    except (TypeError, ValueError) as error:
        raise LoadError(f"{path} is not a valid LoRA config: {one_line(error)}") from None


def describe(config: Any, modules: Collection[str]) -> str:
    kinds = dict.fromkeys(module.rpartition(".")[2] for module in modules)
    method = "DoRA" if config.use_dora else "rsLoRA" if config.use_rslora else "LoRA"
    return f"{method}, rank {config.r}, alpha {config.lora_alpha}, on {', '.join(kinds)}"
