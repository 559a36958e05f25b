"""Replies against OpenAI's published spec."""

import pytest

from tests.api import test_tools as tools
from tests.api.helpers import OPENS

pytestmark = pytest.mark.extended

HELLO = [{"role": "user", "content": "Hello"}]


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
        {"logit_bias": OPENS, "parallel_tool_calls": False},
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
