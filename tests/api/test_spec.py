"""Replies against OpenAI's published spec, which lies beside the repo or at OPENAI_SPEC."""

import json
import os
from pathlib import Path

import jsonschema
import pytest

from tests.api import test_tools as tools

pytestmark = pytest.mark.extended

HELLO = [{"role": "user", "content": "Hello"}]


def or_null(schema):
    if isinstance(schema, list):
        return [or_null(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    plain = {key: or_null(value) for key, value in schema.items()}
    return {"anyOf": [plain, {"type": "null"}]} if schema.get("nullable") is True else plain


@pytest.fixture(scope="module")
def validate():
    path = Path(os.environ.get("OPENAI_SPEC") or Path(__file__).parents[3] / "shared/openai-spec/openapi.json")
    components = or_null(json.loads(path.read_text())["components"])

    def check(body, name):
        jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components}).validate(
            body
        )

    with pytest.raises(jsonschema.ValidationError):
        check({"object": "list"}, "ListModelsResponse")
    return check


def excused(reply):
    """OpenAI's own replies break its spec in these two ways."""
    for choice in reply["choices"]:
        choice["finish_reason"] = choice["finish_reason"] or "stop"
        scores = choice["logprobs"]
        if scores and scores["token_logprobs"][:1] == [None]:
            del scores["token_logprobs"][0], scores["top_logprobs"][0]
    return reply


@pytest.mark.parametrize("more", [{}, {"n": 2, "logprobs": True, "top_logprobs": 3}, {"max_tokens": 0}])
def test_chat(server, validate, more):
    request = {"model": "tiny", "messages": HELLO, "max_tokens": 8} | more
    validate(server.reply("chat/completions", **request), "CreateChatCompletionResponse")
    for chunk in server.chunks("chat/completions", **request, stream_options={"include_usage": True}):
        validate(chunk, "CreateChatCompletionStreamResponse")


@pytest.mark.parametrize(
    "more",
    [
        {"tool_choice": "required", "min_tokens": 120, "logprobs": True},
        {"tool_choice": "required", "max_tokens": 50, "n": 2},
        {"logit_bias": tools.OPENS, "parallel_tool_calls": False},
        {"tools": None, "functions": [{"name": "clock"}], "function_call": {"name": "clock"}},
        {"chat_template_kwargs": {"opener": "<think>"}, "logit_bias": {}, "max_tokens": 5},
    ],
)
def test_chat_with_tools(server, validate, more):
    request = tools.request("hermes", **more)
    validate(server.reply("chat/completions", **request), "CreateChatCompletionResponse")
    for chunk in server.chunks("chat/completions", **request, stream_options={"include_usage": True}):
        validate(chunk, "CreateChatCompletionStreamResponse")


@pytest.mark.parametrize("more", [{}, {"n": 2, "logprobs": 3}, {"echo": True, "logprobs": 1}])
def test_completions(server, validate, more):
    request = {"model": "tiny", "prompt": "Hello"} | more
    chunks = server.chunks("completions", **request, stream_options={"include_usage": True})
    for body in (server.reply("completions", **request), *chunks):
        validate(excused(body), "CreateCompletionResponse")


def test_models_and_errors(server, validate):
    validate(server.http.get("/v1/models").json(), "ListModelsResponse")
    validate(server.http.get("/v1/models/tuned").json(), "Model")
    validate(server.http.get("/v1/models/none").json(), "ErrorResponse")
    validate(server.http.get("/none").json(), "ErrorResponse")
