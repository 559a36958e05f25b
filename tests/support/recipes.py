"""The recipes in adapters/examples, and the two prompt layouts that they must give."""

import json
import re
import shutil
from pathlib import Path

from transformers import AutoTokenizer

FOLDER = Path(__file__).parents[2] / "adapters" / "examples"
NAMES = ("phi", "alpaca", "chat", "math", "plain")

_PREAMBLE = "Below is an instruction that describes a task. Write a response that appropriately completes the request."


def alpaca_text(instruction, given=None):
    """What follows the BOS."""
    middle = f"\n\n### Input:\n{given}" if given else ""
    return f"{_PREAMBLE}\n\n### Instruction:\n{instruction}{middle}\n\n### Response:"


def math_text(system, question):
    """What follows the tokenizer's BOS."""
    return (
        f"<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n{system}<|eot_id|>\n"
        f"<|start_header_id|>user<|end_header_id|>\n{question}<|eot_id|>\n"
        "<|start_header_id|>assistant<|end_header_id|>\n"
    )


def save_llama3_tokenizer(base, folder):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], special_tokens=True)
    tokenizer.add_special_tokens({"bos_token": "<|begin_of_text|>"})
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(folder)
    return folder


def copy_with_stand_ins(folder, model, adapter):
    """Without their `dtype` and `quantize`, so that they share one engine, which is exact."""
    shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
    for path in (folder / f"{name}.toml" for name in NAMES):
        text = re.sub(r"(?m)^(dtype|quantize) = .*", "", path.read_text())
        for key, stand_in in (("model", model), ("adapter", adapter)):
            text = re.sub(rf"(?m)^{key} = .*", f"{key} = {json.dumps(str(stand_in))}", text)
        path.write_text(text)
