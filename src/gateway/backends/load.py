"""Finds the backend from a model's files, and loads it."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig

from gateway.backends import fallback, families
from gateway.backends.checkpoint import Checkpoint
from gateway.backends.fallback_runner import FallbackRunner
from gateway.backends.lora import LoraAdapter
from gateway.backends.quantization import FourBit, bitsandbytes, four_bit, stored_method
from gateway.backends.weights import DecoderLoader
from gateway.core.errors import LoadError, one_line
from gateway.core.files import CONFIG, MODEL_WEIGHTS, clean_view, read_json
from gateway.core.specs import AdapterSpec, BaseSpec, Hardware, ModelInfo
from gateway.engine.runner import Runner
from gateway.kernels.select import select_kernels
from gateway.runtime.machine import free_memory
from gateway.runtime.runner import DecoderRunner

OnProgress = Callable[[int, int], None]  # done, total

_CONTEXT_IF_UNDECLARED = 2048
_FOUR_BIT_BYTES = 0.5 + 4 / 64  # a code, and its share of a scale


@dataclass(frozen=True)
class _Base:
    spec: BaseSpec
    config: families.Config
    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype
    four_bit: FourBit | None


def load(
    spec: BaseSpec, adapters: list[AdapterSpec], hardware: Hardware, on_progress: OnProgress
) -> tuple[Runner, ModelInfo]:
    folder, device = Path(spec.path), _device(spec.device)
    raw = read_json(folder / CONFIG)
    checkpoint = Checkpoint(folder, MODEL_WEIGHTS)
    with clean_view(folder) as view:
        config = _config(spec, view, raw)
        base = _Base(spec, config, checkpoint, device, _dtype(spec, checkpoint, device), four_bit(spec, raw))
        if reason := _why_fallback(base, raw):
            return _load_fallback(base, view, adapters, reason, stored_method(raw))
    return _load_decoder(base, adapters, hardware, on_progress)


def _why_fallback(base: _Base, raw: dict[str, Any]) -> str | None:
    if base.spec.backend == "transformers":
        return "the manifest asks for it"
    method = stored_method(raw)
    missing = f"{method} weights" if method and not base.four_bit else families.unimplemented(raw, base.config)
    return missing and f"our decoder doesn't implement {missing}"


def _load_decoder(
    base: _Base, specs: list[AdapterSpec], hardware: Hardware, on_progress: OnProgress
) -> tuple[Runner, ModelInfo]:
    adapters = {spec.digest: LoraAdapter(Path(spec.path)) for spec in specs}
    _check_memory(base, base.dtype, [adapter.checkpoint for adapter in adapters.values()], widens=False)
    kernels = select_kernels(base.device, base.dtype, hardware.kernels)
    done, total = itertools.count(1), base.config.num_hidden_layers + len(adapters)
    loader = DecoderLoader(base.checkpoint, base.config, kernels, base.four_bit, slots=len(adapters) + 1)
    decoder = loader.load(lambda: on_progress(next(done), total))
    slots, descriptions = {digest: slot for slot, digest in enumerate(adapters, 1)}, {}
    for digest, adapter in adapters.items():
        descriptions[digest] = adapter.install(decoder, base.config, slots[digest])
        on_progress(next(done), total)
    return DecoderRunner(decoder, slots), ModelInfo(
        backend=families.FAMILIES[base.config.model_type].backend,
        architecture=base.config.model_type,
        kernels=kernels.name,
        device=str(base.device),
        dtype=str(base.dtype).removeprefix("torch."),
        quantization=str(base.four_bit) if base.four_bit else None,
        vocab_size=decoder.shape.vocab_size,
        context_length=decoder.shape.context_length,
        adapters=descriptions,
    )


def _load_fallback(
    base: _Base, folder: Path, adapters: list[AdapterSpec], reason: str, stored: str | None
) -> tuple[Runner, ModelInfo]:
    bitsandbytes()  # before transformers or PEFT imports it unguarded
    dtype = base.dtype
    if base.spec.dtype == "auto" and base.device.type == "cpu" and not _cpu_is_fast_in(dtype):
        dtype = torch.float32
    _check_memory(base, dtype, [], widens=True)
    model = fallback.load_model(base.spec, folder, base.config, base.device, dtype, base.four_bit)
    text_config = model.config.get_text_config()
    context_length = families.context_length(text_config) or _CONTEXT_IF_UNDECLARED
    model, descriptions = fallback.add_adapters(model, adapters)
    return FallbackRunner(model, dtype, context_length), ModelInfo(
        backend="transformers",
        why_fallback=reason,
        architecture=base.config.model_type,
        kernels="torch",
        device=str(base.device),
        dtype=str(dtype).removeprefix("torch."),
        quantization=str(base.four_bit) if base.four_bit else stored,
        vocab_size=text_config.vocab_size,
        context_length=context_length,
        adapters=descriptions,
    )


def _config(spec: BaseSpec, folder: Path, raw: dict[str, Any]) -> families.Config:
    # The permission never forces: an architecture that transformers knows runs none of the model's code.
    own_code = "auto_map" in raw and raw.get("model_type") not in CONFIG_MAPPING
    if own_code and not spec.trust_remote_code:
        raise LoadError(
            f"{spec.path} brings its own Python code for the architecture {raw.get('model_type')}. "
            "If you trust it, pass --trust-remote-code, or set trust_remote_code = true in its manifest."
        )
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=own_code)
    except Exception as error:
        raise LoadError(f"transformers can't read {Path(spec.path, CONFIG)}: {one_line(error)}") from None


def _device(name: str) -> torch.device:
    cards = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not cards):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= cards:
        raise LoadError(f"there is no device {name}: torch {torch.__version__} sees {cards} GPUs. Use --device cpu.")
    return torch.device("cuda", index)


def _dtype(spec: BaseSpec, checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    dtype: torch.dtype = checkpoint.main_dtype() if spec.dtype == "auto" else getattr(torch, spec.dtype)
    lacks_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if spec.dtype == "auto" and dtype == torch.bfloat16 and lacks_bf16 else dtype


def _cpu_is_fast_in(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and bool(torch.cpu._is_avx512_bf16_supported())


def _check_memory(base: _Base, dtype: torch.dtype, adapters: list[Checkpoint], widens: bool) -> None:
    """`widens`: whether 16-bit weights take four bytes under float32."""
    needed = sum(math.prod(entry.shape) * dtype.itemsize for part in adapters for entry in part.entries.values())
    for name, entry in base.checkpoint.entries.items():
        size: float = dtype.itemsize if widens else min(dtype.itemsize, entry.dtype.itemsize)
        if not entry.dtype.is_floating_point:
            size = 1
        elif base.four_bit and len(entry.shape) == 2 and not any(word in name for word in ("embed", "lm_head", "wte")):
            size = _FOUR_BIT_BYTES
        needed += int(math.prod(entry.shape) * size)
    if needed > (free := free_memory(base.device)):
        fix = "Free some memory." if base.four_bit else "Free some memory, or use --quantize nf4."
        raise LoadError(
            f"not enough memory: the weights need {needed / 1e9:.2f} GB, "
            f"and {free / 1e9:.2f} GB is free on {base.device}. {fix}"
        )
