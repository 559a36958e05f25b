"""Small real tokenizers of both kinds: byte-level BPE, and SentencePiece with byte fallback."""

import io
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

VOCABULARY = 400
BOS, EOS, START, END = range(4)

CORPUS = [
    "The quick brown fox jumps over the lazy dog, doesn't it?",
    "Hello there. Tell me a story about a river, a lamp and three small boats!",
    "system user assistant: one two three four five six seven eight nine ten",
    "Numbers like 12 and 345 are counted, weighed and written down in the evening.",
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ opener }}{% endif %}"
)


def save_byte_level(folder, template=TEMPLATE):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 20,  # as in real models, the last ids only pad the embeddings
        special_tokens=["<s>", "</s>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    saved = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    saved.save_pretrained(folder)
    return folder


def add_tokens(folder, tokens, **settings):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(tokens)
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def save_sentencepiece(folder):
    """With no tokenizer.json, as older Llama fine-tunes are."""
    import sentencepiece  # not at the top: scripts/gpu-check imports this module where it is missing

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY - 20,
        byte_fallback=True,
        user_defined_symbols=["\n", "▁▁▁▁", "<b>"],  # as Gemma has them
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "clean_up_tokenization_spaces": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
