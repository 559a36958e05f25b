import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langsmith import tracing_context

from tests.api.helpers import ENDS, NO_THOUGHT, Weather


@pytest.fixture
def chat(server):
    def make(model="llama3", **settings):
        settings = {"seed": 1, "max_tokens": 300, "max_retries": 0} | settings
        return ChatOpenAI(model=model, base_url=f"{server.url}/v1", api_key="unused", **settings)

    with tracing_context(enabled=False):
        yield make


def test_invoke_stream_and_batch(chat):
    model = chat(max_tokens=8)
    reply = model.invoke("Hello")
    assert reply.usage_metadata["output_tokens"] == 8
    assert "".join(chunk.content for chunk in model.stream("Hello")) == reply.content
    first, second = model.batch(["Hello", "Goodbye"])
    assert first.content == reply.content != second.content


def test_bind_tools(chat):
    @tool(args_schema=Weather)
    def weather(city, hourly):
        """Tells the weather."""
        return f"sun in {city}"

    model = chat(logit_bias=NO_THOUGHT | ENDS).bind_tools([weather], tool_choice="any")
    reply = model.invoke("Is it warm?")
    first, *rest = model.stream("Is it warm?")
    assert [call["args"] for call in sum(rest, first).tool_calls] == [call["args"] for call in reply.tool_calls] != []
    history = [HumanMessage("Is it warm?"), reply, *map(weather.invoke, reply.tool_calls)]
    assert history[-1].content.startswith("sun in")
    answer = chat(extra_body={"guided_choice": ["Yes."]}).bind_tools([weather], tool_choice="none").invoke(history)
    assert (answer.content, answer.tool_calls) == ("Yes.", [])


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(chat, method):
    assert isinstance(chat().with_structured_output(Weather, method=method).invoke("Is it warm?"), Weather)


def test_structured_output_in_json_mode(chat):
    """The server gets no schema here, so a random model is only pushed to close its object."""
    assert chat(logit_bias={96: 100}).with_structured_output(method="json_mode").invoke("In JSON, please.") == {}


def test_the_context_overflow_error(chat):
    with pytest.raises(ContextOverflowError):
        chat("tiny").invoke("# " * 300)
