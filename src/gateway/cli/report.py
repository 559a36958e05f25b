"""How a model is served, in words."""

from gateway.core.calls import Conversation
from gateway.core.errors import RequestError
from gateway.service.model import ServedModel

# An adapter's files don't say how its base was quantized in training.
QLORA_NOTE = "the base is not quantized; for an adapter trained with QLoRA, use --quantize nf4"


def backend(model: ServedModel) -> str:
    info = model.info
    if info.why_fallback:
        return f"transformers (the slower fallback: {info.why_fallback})"
    return "lora" if model.plan.adapter else info.backend


def weights(model: ServedModel) -> str:
    info = model.info
    return f"{info.quantization}, computed in {info.dtype}" if info.quantization else info.dtype


def runs_on(model: ServedModel) -> str:
    info = model.info
    graphs = "" if info.device == "cpu" else ", with CUDA graphs" if model.graphs else ", without CUDA graphs"
    return f"{info.device}, {info.kernels} kernels{graphs}"


def lacks_qlora_base(model: ServedModel) -> bool:
    return bool(model.plan.adapter) and not model.info.quantization


def summary(model: ServedModel) -> str:
    on = f" on {model.plan.base_name}" if model.plan.adapter else ""
    return f"{model.plan.name}: {backend(model)}{on}; {weights(model)}; {runs_on(model)}"


def details(model: ServedModel) -> str:
    plan, info, text = model.plan, model.info, model.text
    stops = [
        f"{token} {text.tokenizer.token_bytes(token).decode(errors='replace')!r}" for token in sorted(model.stop_ids)
    ]
    folds = " (system text goes into the user's turn)" if text.template.folds_system else ""
    lines = {
        "aliases": ", ".join(plan.manifest.aliases),
        "backend": backend(model),
        "base": f"{plan.base_name} ({info.architecture})",
        "adapter": plan.adapter and info.adapters[plan.adapter.digest],
        "weights": weights(model),
        "note": QLORA_NOTE if lacks_qlora_base(model) else None,
        "runs on": runs_on(model),
        "context": f"{model.context_length} tokens; the cache holds {model.cache_tokens}",
        "defaults": ", ".join(f"{name} {value!r}" for name, value in text.defaults.given().items()),
        "template": text.template.origin + folds,
        "stops at": ", ".join([*stops, *map(repr, text.template.stops)]),
    }
    sample = Conversation([{"role": "user", "content": "Hello"}])
    try:
        ids = text.template.encode(sample)
        lines |= {"prompt": repr(text.tokenizer.decode(ids)), "ids": str(ids)}
    except RequestError as error:
        lines["prompt"] = str(error)
    return "\n".join([plan.name, *(f"  {label:<9} {value}" for label, value in lines.items() if value)])
