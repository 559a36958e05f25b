"""A second model on the same weights, for PEFT to change as it likes."""

import copy
import itertools
from typing import Any

import torch

from gateway.backends.checkpoint import Checkpoint
from gateway.backends.fallback.model import Model
from gateway.backends.fallback.tensors import unwrapped

_VOCABULARY_AXES = {"weight": 0, "lora_embedding_A": 1, "lora_B.weight": 0}


def twin_of(model: Model, shares: bool = True) -> Model:
    """Has modules and parameters of its own. If it `shares`, their values are the model's, and must not be written."""
    memo: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers() if shares}
    for parameter in model.parameters() if shares else ():
        plain = type(parameter) is torch.nn.Parameter  # PEFT replaces a quantized one, and never changes it
        memo[id(parameter)] = torch.nn.Parameter(parameter.data, requires_grad=False) if plain else parameter
        if state := getattr(parameter, "quant_state", None):
            memo[id(state)] = state
    return copy.deepcopy(model, memo)


def resize_for(model: Model, adapter: Checkpoint, tokenizer_size: int) -> int:
    """Gives the model the vocabulary that it had in the adapter's training, and returns its size."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if any(module is table for table in tables)]
    axes = {
        f"base_model.model.{name}.{end}": axis
        for name, (end, axis) in itertools.product(names, _VOCABULARY_AXES.items())
    }
    matrices = ((unwrapped(key), entry.shape) for key, entry in adapter.entries.items() if len(entry.shape) == 2)
    before: int = tables[0].weight.shape[0]
    size = next((shape[axes[key]] for key, shape in matrices if key in axes), max(before, tokenizer_size))
    if size != before:
        model.resize_token_embeddings(size, mean_resizing=False)
        # Rows that the adapter doesn't bring were never trained, and transformers starts them at the mean.
        for values in (*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()):
            values.data[before:] = values.data[:before].mean(0, dtype=torch.float32)
    return size
