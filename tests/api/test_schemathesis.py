"""Requests that Schemathesis draws from our own spec, valid and not. For a longer search, set FUZZ_EXAMPLES and FUZZ_SEED."""

import os
import re
from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

pytestmark = pytest.mark.extended

EXAMPLES, SEED = int(os.environ.get("FUZZ_EXAMPLES", 10)), int(os.environ.get("FUZZ_SEED", 0))
MODELS = ["tiny", "tuned", "hermes", "llama3", "mistral", "phi4", "plain", "math", "alpaca"]
SOUND = {"messages": [{"role": "user", "content": "Hello"}], "prompt": "Hello", "input": "Hello", "max_tokens": 4}
LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")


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
    answered, faults = Counter(), {}

    def send(case, model, is_real):
        real = {"name": model, "response_id": stored} if is_real and case.method != "DELETE" else {}
        case.path_parameters = {name: real.get(name, value) for name, value in case.path_parameters.items()}
        body = tamed(case.body, model) if isinstance(case.body, dict) else case.body
        for _ in range(12):
            case.body = body
            response = case.call(base_url=server.url, timeout=120)
            answered[case.operation.label] += response.status_code == 200
            if response.status_code >= 500 or "Its log has the details" in response.text:  # the latter in a stream
                faults[case.operation.label, response.text[-300:]] = body
            if response.status_code != 400 or not isinstance(body, dict) or not (body := mended(body, response)):
                return
            body = tamed(body, model)

    for operation in (result.ok() for result in schema.get_all_operations()):
        if operation.path.startswith("/admin/") and operation.method.upper() != "GET":
            continue  # a first key would close the server to the other tests
        for mode in GenerationMode:

            @seed(SEED)
            @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
            @given(operation.as_strategy(generation_mode=mode), st.sampled_from(MODELS), st.booleans())
            def fuzz(case, model, is_other):
                send(case, model, not is_other)

            if mode is GenerationMode.POSITIVE or operation.body:
                fuzz()

    print(answered)
    assert not faults
    deep = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/models/{name}", "/tokenize"]
    assert [path for path in deep if not answered[f"POST {path}"]] == []
    assert server.http.get("/v1/models").json() == models
