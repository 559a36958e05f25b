"""A call to engine requests. All that can be wrong with a call is found here, before anything is sent."""

import asyncio
import hashlib
import secrets
from collections.abc import Iterable

from gateway.core.calls import Call, Conversation, Prompt
from gateway.core.errors import PromptTooLong, RequestError
from gateway.core.generation import GenerationRequest, SamplingParams
from gateway.service.choice import Choice
from gateway.service.generation import Generation
from gateway.service.model import ServedModel
from gateway.text.tokenizer import Tokenizer, TooManyTokens

MAX_CHOICES = 4096
MAX_IDS = 4_000_000  # the engine holds a copy for each choice


async def admit(model: ServedModel, call: Call) -> Generation:
    """`model` is from `Registry.hold`."""
    assert model.copy or not model.adapter
    model.base.engine.check_running()
    if len(call.prompts) * call.n > MAX_CHOICES:
        raise RequestError(f"A request may ask for {MAX_CHOICES} choices at most (prompts times `n`). Split it.", "n")
    _check_ids(model, call.logit_bias, "logit_bias")
    _check_ids(model, call.stop_ids, call.spellings.get("stop_token_ids", "stop_token_ids"))
    # In a thread: a long prompt must not stall the other streams.
    return Generation(model, call, await asyncio.to_thread(_all_choices, model, call))


def _all_choices(model: ServedModel, call: Call) -> list[Choice]:
    choices: list[Choice] = []
    size = 0
    for prompt in call.prompts:
        choices += _choices(model, call, prompt)
        size += call.n * (len(choices[-1].request.prompt) + len(call.logit_bias) + len(call.stop_ids))
        if size > MAX_IDS:
            raise RequestError(
                f"Over all its choices, a request may have {MAX_IDS} ids in its prompts, `logit_bias` and "
                "`stop_token_ids`. Split it, or lower `n`.",
                "n",
            )
    return choices


def _choices(model: ServedModel, call: Call, prompt: Prompt) -> list[Choice]:
    options = call.options.over(model.text.defaults).over(call.defaults)
    given = options.given()
    stop, seed, wanted = given.pop("stop", []), given.pop("seed", None), given.pop("max_tokens", None)
    if not given.pop("do_sample", True):
        given["temperature"] = 0
    stops = [stop] if isinstance(stop, str) else list(stop)

    is_chat = isinstance(prompt, Conversation)
    param = "messages" if is_chat else "prompt"
    param = call.spellings.get(param, param)
    stops += model.text.template.stops if is_chat else []
    try:
        ids = _encode(model, prompt, call.truncate)
    except TooManyTokens as error:
        raise PromptTooLong(f"at least {error.at_least}", model.context_length, param) from None
    if not ids:
        raise RequestError(f"`{param}` has no tokens. Give the model some text to go on from.", param)
    room = model.context_length - len(ids)
    if room < (0 if wanted == 0 else 1):
        raise PromptTooLong(len(ids), model.context_length, param)
    _check_ids(model, ids, param)

    given |= {
        "max_tokens": room if wanted is None else min(wanted, room),
        "min_tokens": min(options.min_tokens or 0, room),
        "top_k": max(options.top_k or 0, 0),
        "logit_bias": call.logit_bias,
        "stop_ids": frozenset(call.stop_ids) | (frozenset() if call.ignore_eos else model.stop_ids),
        "logprobs": call.logprobs,
        "score_prompt": call.score_prompt,
    }
    echo = _echo(model.text.tokenizer, prompt, ids) if call.echo else None
    adapter = model.copy.digest if model.copy else None
    requests = [
        GenerationRequest(model.base.engine.new_id(), ids, SamplingParams(**given, seed=_seed(seed, index)), adapter)
        for index in range(call.n)
    ]
    return [Choice(request, model.text.tokenizer, stops, echo, call.show_special_tokens) for request in requests]


def _encode(model: ServedModel, prompt: Prompt, keep: int | None) -> list[int]:
    tokenizer, limit = model.text.tokenizer, model.context_length
    if isinstance(prompt, Conversation):
        ids = model.text.template.encode(prompt, limit, keep)
    else:
        ids = tokenizer.encode_prompt(prompt, True, limit, keep) if isinstance(prompt, str) else prompt
    return ids if keep is None else tokenizer.truncate(ids, keep)


def _echo(tokenizer: Tokenizer, prompt: Prompt, ids: list[int]) -> str:
    if isinstance(prompt, Conversation):
        return tokenizer.decode([token for token in ids if token not in tokenizer.special_ids])
    return prompt if isinstance(prompt, str) else tokenizer.decode(ids)


def _seed(seed: int | None, index: int) -> int:
    if seed is None:
        return secrets.randbits(64)
    return int.from_bytes(hashlib.blake2b(f"{seed}:{index}".encode(), digest_size=8).digest())


def _check_ids(model: ServedModel, ids: Iterable[int], param: str) -> None:
    size = model.vocab_size
    if (bad := next((token for token in ids if not 0 <= token < size), None)) is not None:
        raise RequestError(f"`{param}` has the token id {bad}, but this model's ids run from 0 to {size - 1}.", param)
