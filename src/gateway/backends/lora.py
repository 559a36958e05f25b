"""A PEFT LoRA folder into one slot of a decoder, unmerged."""

import math
from pathlib import Path

import torch
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from gateway.backends.adapter_config import describe, read_lora_config
from gateway.backends.checkpoint import Checkpoint, name_some
from gateway.backends.families import Config, projections
from gateway.core.errors import LoadError
from gateway.core.files import ADAPTER_WEIGHTS
from gateway.kernels.protocol import LoraPart
from gateway.runtime.decoder import Decoder

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


class LoraAdapter:
    """Opening one checks its config and its file, so that a bad adapter fails before its base has loaded."""

    def __init__(self, folder: Path, base: Checkpoint, base_config: Config) -> None:
        self._folder, self._base_config = folder, base_config
        self._config = read_lora_config(folder)
        if str(self._config.target_modules).lower() == "all-linear":
            self._config.target_modules = ".*_proj"
        self.checkpoint = Checkpoint(folder, ADAPTER_WEIGHTS)
        for module in (_EMBEDDING, _HEAD):
            for name in [name for name in self.checkpoint.entries if f".{module}." in name]:
                if name != f"base_model.model.{module}.weight" or not self._is_a_copy(name, module, base):
                    raise LoadError(
                        f"the adapter {folder} changes {module}, which our decoder doesn't support. Merge it into "
                        'its base with PEFT; or, if it adds no tokens, set backend = "transformers" in a manifest.'
                    )

    def _is_a_copy(self, name: str, module: str, base: Checkpoint) -> bool:
        """PEFT may save the base's embeddings and head although they were never trained."""
        saved, own = self.checkpoint.take(name), base.entries.get(f"{module}.weight")
        if own is None and self._base_config.tie_word_embeddings:
            own = base.entries.get(f"{_EMBEDDING}.weight")
        return own is not None and torch.equal(saved, own.read().to(saved.dtype))

    def install(self, decoder: Decoder, slot: int) -> str:
        """Returns a description."""
        adapted = []
        for index, layer in enumerate(decoder.layers):
            for name, projection in projections(self._base_config, decoder.shape, index).items():
                parts, offset = [], 0
                for module, outputs in projection.modules.items():
                    if check_target_module_exists(self._config, module):
                        parts.append(self._part(module, projection.inputs, outputs, offset))
                        adapted.append(module)
                    offset += outputs
                getattr(layer, name).set_lora(slot, parts)
        if self.checkpoint.untaken:
            raise LoadError(
                f"the adapter {self._folder} has tensors that match no targeted module of its base: "
                f"{name_some(self.checkpoint.untaken)}. Check that this is the base it was trained on."
            )
        return describe(self._config, adapted)

    def _part(self, module: str, inputs: int, outputs: int, offset: int) -> LoraPart:
        config = self._config
        rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, module), config.r)
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, module), config.lora_alpha)
        a = self.checkpoint.take(f"base_model.model.{module}.lora_A.weight", rank, inputs)
        b = self.checkpoint.take(f"base_model.model.{module}.lora_B.weight", outputs, rank)
        return LoraPart(a, b, alpha / (math.sqrt(rank) if config.use_rslora else rank), offset)
