"""Requests that Schemathesis draws from our own spec, valid and not. FUZZ_EXAMPLES and FUZZ_SEED widen the search."""

import copy
import os
import random
import re
from collections import Counter

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode

pytestmark = pytest.mark.extended

EXAMPLES, SEED = int(os.environ.get("FUZZ_EXAMPLES", 10)), int(os.environ.get("FUZZ_SEED", 0))
MODELS = ["tiny", "tuned", "hermes", "llama3", "mistral", "phi4", "plain", "math", "alpaca"]
SOUND = {"messages": [{"role": "user", "content": "Hello"}], "prompt": "Hello", "input": "Hello", "max_tokens": 4}
LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")
# Schemathesis takes minutes to negate the larger schemas, so `spoiled` makes most of the invalid bodies.
NEGATIVE = ("/v1/completions", "/v1/embeddings", "/detokenize", "/v1/load_lora_adapter")
SPOILED = 3  # for each body
ODD = [
    None,
    True,
    -1,
    0,
    0.5,
    2**63,
    10**30,
    1e308,
    "",
    "a",
    "\0",
    [],
    [None],
    [[]],
    [{}],
    {},
    {"type": []},
    {"a": None},
]


def spoiled(value, chance):
    """With something odd in one place, at any depth."""
    if not value or not isinstance(value, dict | list):
        return copy.deepcopy(chance.choice(ODD))
    value, key = copy.copy(value), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = spoiled(value[key] if chance.random() < 0.7 else None, chance)
    return value


def tamed(body, model):
    """For a model that exists, short, and of no adapter that another test needs."""
    body = body | {"model": model} | {name: "fuzz" for name in ("lora_name", "lora_path") if body.get(name)}
    for table in (body, body.get("parameters"), body.get("generation_params")):
        if isinstance(table, dict):
            table |= {name: min(table[name], 4) for name in LENGTHS if isinstance(table.get(name), int | float)}
            table |= {"max_tokens": 4} if table.get("max_tokens") in (None, []) else {}
    return body


def mended(body, response):
    """Without the field that was refused, so that the others get further. None if nothing is left to mend."""
    names = re.findall(r"`(\w+)", response.text)
    for name in names:
        if name in body and name not in SOUND:
            return {key: value for key, value in body.items() if key != name}
        if name in SOUND and body.get(name) != SOUND[name]:
            return body | {name: SOUND[name]}
    return None


def test_no_request_gets_a_5xx(server):
    models = server.http.get("/v1/models").json()
    stored = server.reply("responses", model="tiny", input="Hello", max_output_tokens=2)["id"]
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    answered, faults, chance = Counter(), {}, random.Random(SEED)

    def send(case, body, model):
        """Returns the body in the last form that was sent."""
        for _ in range(12):
            case.body = sent = tamed(body, model) if isinstance(body, dict) else body
            response = case.call(base_url=server.url, session=session, timeout=120)
            answered[case.operation.label] += response.status_code == 200
            if response.status_code >= 500 or "Its log has the details" in response.text:  # the latter in a stream
                faults[case.operation.label, response.text[-300:]] = sent
            if response.status_code != 400 or not isinstance(sent, dict) or not (body := mended(sent, response)):
                break
        return sent

    def fuzz(operation, mode):
        @seed(SEED)
        @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def each(case):
            model = chance.choice(MODELS)
            real = {"name": model, "response_id": stored} if chance.random() < 0.7 and case.method != "DELETE" else {}
            case.path_parameters = {name: real.get(name, value) for name, value in case.path_parameters.items()}
            body = send(case, case.body, model)
            for _ in range(SPOILED if isinstance(body, dict) else 0):
                send(case, spoiled(body, chance), model)

        each()

    with requests.Session() as session:
        session.trust_env = False
        for operation in (result.ok() for result in schema.get_all_operations()):
            if operation.path.startswith("/admin/") and operation.method.upper() != "GET":
                continue  # a first key would close the server to the other tests
            fuzz(operation, GenerationMode.POSITIVE)
            if operation.path in NEGATIVE:
                fuzz(operation, GenerationMode.NEGATIVE)

    print(answered)
    assert not faults
    deep = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/models/{name}", "/tokenize"]
    assert [path for path in deep if not answered[f"POST {path}"]] == []
    assert server.http.get("/v1/models").json() == models
