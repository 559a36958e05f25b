"""Any other causal LM, loaded by transformers, with PEFT for its adapters."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModelForCausalLM, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers as convert_adapter,
)
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from gateway.backends.adapter_config import FALLBACK_ONLY, describe, read_lora_config
from gateway.backends.checkpoint import Checkpoint, name_some
from gateway.backends.families import Config
from gateway.backends.placement import room_on
from gateway.backends.quantization import FourBit, bitsandbytes
from gateway.core.errors import LoadError, one_line
from gateway.core.files import ADAPTER_WEIGHTS
from gateway.core.specs import AdapterSpec, BaseSpec

Model = Any


def load_model(
    spec: BaseSpec,
    folder: Path,
    config: Config,
    devices: list[torch.device],
    dtype: torch.dtype,
    four_bit: FourBit | None,
) -> Model:
    options: dict[str, Any] = {"device_map": {"": devices[0]}}
    if len(devices) > 1:  # with no entry for the CPU, so that nothing is left there
        options = {"device_map": "auto", "max_memory": {device.index: room_on(device) for device in devices}}
    if four_bit and not four_bit.stored:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=four_bit.kind, bnb_4bit_use_double_quant=four_bit.double
        )
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the default one leaves the cap out
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            trust_remote_code=spec.trust_remote_code and not type(config).__module__.startswith("transformers."),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below, by name
            **options,
        )
    except Exception as error:
        raise LoadError(f"transformers can't load {spec.path} as a causal language model: {one_line(error)}") from None
    if getattr(config, "quantization_config", None) and not getattr(model, "is_quantized", False):
        raise LoadError(f"{spec.path} is quantized in a way that transformers lacks: {config.quantization_config}.")
    # transformers only warns of these, and goes on with random weights or without the file's.
    buffers = ("attn.bias", "attention.bias", "masked_bias", "inv_freq")  # constants that older releases saved
    for problem, names in (
        ("lacks the tensors", report["missing_keys"]),
        ("has the wrong shape for", [entry[0] for entry in report["mismatched_keys"]]),
        ("has no place for the tensors", [name for name in report["unexpected_keys"] if not name.endswith(buffers)]),
    ):
        if names:
            raise LoadError(f"{spec.path} {problem} {name_some(names)}. Check that its config fits its weights.")
    for module in model.modules():
        if isinstance(module, bitsandbytes().nn.Linear4bit):
            module.compute_dtype, module.compute_type_is_set = dtype, True
            # bitsandbytes' fused CPU product always computes in bfloat16, and takes only these shapes.
            if dtype != torch.bfloat16 or module.out_features % 32 or module.in_features % 64:
                module.support_avx512bf16_for_cpu = False
    return model.eval()


def add_adapters(model: Model, adapters: list[AdapterSpec]) -> tuple[Model, dict[str, str]]:
    """Returns the wrapped model, in which each adapter is named by its digest, and their descriptions."""
    descriptions: dict[str, str] = {}
    for adapter in adapters:
        folder, name = Path(adapter.path), adapter.digest
        config, checkpoint = read_lora_config(folder, FALLBACK_ONLY), Checkpoint(folder, ADAPTER_WEIGHTS)
        try:
            with warnings.catch_warnings(action="ignore"):
                if descriptions:
                    model.add_adapter(name, config)
                else:
                    model = PeftModelForCausalLM(model, config, name)
                # An adapter from an older transformers names its modules as they were then.
                checkpoint.rewrite(partial(convert_adapter, model, config, adapter_name=name))
        except (KeyError, TypeError, ValueError) as error:
            raise LoadError(f"the adapter {folder} doesn't fit its base: {one_line(error)}") from None
        expected = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        tensors = {key: checkpoint.take(key, *tensor.shape) for key, tensor in expected.items()}
        for key in sorted(checkpoint.untaken):
            if not _is_the_bases_own(model, key, checkpoint.take(key)):
                raise LoadError(
                    f"the adapter {folder} has the tensor {key}, which would change the base or fits nowhere in it. "
                    "Check the base, or merge the adapter into it with PEFT and serve the result."
                )
        set_peft_model_state_dict(model, tensors, name)
        descriptions[name] = describe(config, [key.partition(".lora_")[0] for key in expected if ".lora_" in key])
    return model.eval(), descriptions


def _is_the_bases_own(model: Model, key: str, tensor: torch.Tensor) -> bool:
    """PEFT saves a copy of the embeddings beside a LoRA on them."""
    own = model.state_dict().get(key)
    return own is not None and own.shape == tensor.shape and torch.equal(own, tensor.to(own))
