"""An adapter's tensors into a PEFT model. PEFT itself passes over one that is missing or has no place."""

from collections.abc import Container
from functools import partial

import peft
import torch
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers as convert_adapter,
)

from gateway.backends.checkpoint import Checkpoint, check_complete, checked
from gateway.backends.fallback.model import Model

_WRAPPERS = (".base_layer", ".token_adapter", ".original_module")
_TOKENS = "trainable_tokens_delta"


def unwrapped(key: str) -> str:
    for wrapper in _WRAPPERS:
        key = key.replace(wrapper, "")
    return key


def fill(model: Model, name: str, checkpoint: Checkpoint, shared: Container[int]) -> None:
    """`shared` has the addresses of the weights that other models read."""
    config = model.peft_config[name]
    # An adapter from an older transformers names its modules as they were then.
    checkpoint.rewrite(partial(convert_adapter, model, config, adapter_name=name))
    expected = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    tensors = {}
    for key in expected.keys() & checkpoint.entries.keys():
        # AdaLoRA is saved without the ranks that it has pruned.
        fixed = expected[key].is_floating_point() and config.peft_type != "ADALORA"
        tensors[key] = checked(checkpoint.claim(key, *(expected[key].shape if fixed else ())), key).read()

    # Beside its own tensors, PEFT may save the embeddings and the head, which count, and copies of its own.
    state = model.state_dict(keep_vars=True)
    shapes = [table.weight.shape for table in (model.get_input_embeddings(), model.get_output_embeddings())]
    tables = {unwrapped(key): value for key, value in state.items() if value.shape in shapes}
    own = set(map(unwrapped, expected))
    for key in sorted(checkpoint.untaken):
        if (table := tables.get(unwrapped(key))) is not None:
            saved = checked(checkpoint.claim(key, *table.shape), key).read().to(table)
            if not torch.equal(table, saved):
                table.data = saved.clone()
        elif unwrapped(key).replace(".modules_to_save.default", "").replace(".modules_to_save", "") in own or (
            key.endswith(_TOKENS) and any(other.endswith(_TOKENS) for other in own)
        ):
            checkpoint.claim(key)
    check_complete(checkpoint, expected.keys() - tensors.keys())

    for key in state.keys() & tensors.keys():  # a trained bias is written where the base's is
        if state[key].data_ptr() in shared:
            state[key].data = state[key].data.clone()
    peft.set_peft_model_state_dict(model, tensors, name)
