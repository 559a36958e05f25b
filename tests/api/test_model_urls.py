"""Each model's own URL, and Hugging Face's client against it."""

import huggingface_hub
import pytest
from huggingface_hub import errors
from transformers import AutoTokenizer

from tests.support import oracle

TEXT = "Tell me a story about a river"
HELLO = [{"role": "user", "content": "Hello there."}]
GREEDY = {"max_tokens": 12, "temperature": 0}


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)  # or it calls the Hub too

    def only_our_server(request):
        assert str(request.url).startswith(server.url)

    monkeypatch.setitem(huggingface_hub.get_session().event_hooks, "request", [only_our_server])
    return lambda path: huggingface_hub.InferenceClient(server.url + path, token="unused")


def completed(server, model):
    return server.reply("completions", model=model, prompt=TEXT, **GREEDY)["choices"][0]["text"]


def chatted(server, model):
    return server.reply("chat/completions", model=model, messages=HELLO, **GREEDY)["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("tuned", "tuned"),
        ("team/set", "team/set"),
        ("team%2Fset", "team/set"),
        ("/runs/v1/merged", "/runs/v1/merged"),
        ("runs/v1/merged", "/runs/v1/merged"),
        ("plain/v1/models/2", "plain/v1/models/2"),
    ],
)
def test_the_url_chooses_the_model(server, path, name):
    own = server.client.with_options(base_url=f"{server.url}/models/{path}/v1")
    for placeholder in ("gpt-4", "tiny"):
        chat = own.chat.completions.create(model=placeholder, messages=HELLO, **GREEDY)
        assert (chat.model, chat.choices[0].message.content) == (name, chatted(server, name))
    expected = completed(server, name)
    assert own.completions.create(model="", prompt=TEXT, **GREEDY).choices[0].text == expected
    assert [card.id for card in own.models.list()] == [own.models.retrieve("gpt-4").id] == [name]
    for end in ("", "/"):
        [body] = server.http.post(f"/models/{path}{end}", json={"inputs": TEXT, "model": "tiny"} | GREEDY).json()
        assert body["generated_text"].strip() == expected.strip() != completed(server, "tiny").strip()


@pytest.mark.parametrize(("named", "model"), [(None, "tiny"), ("whatever", "tiny"), ({}, "tiny"), ("tuned", "tuned")])
def test_the_root_is_the_default_model(server, named, model):
    body = {"inputs": TEXT, "model": named} | GREEDY
    assert server.http.post("/", json=body).json() == [{"generated_text": completed(server, model)}]


def test_openais_routes_keep_openais_errors(server):
    unknown = server.http.post("/models/no/such/v1/completions", json={"model": "tiny", "prompt": "a"})
    assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "model_not_found")
    assert "'no/such'" in unknown.json()["error"]["message"]
    assert "no route GET /models/tiny/v1/no." in server.http.get("/models/tiny/v1/no").json()["error"]["message"]


@pytest.mark.parametrize(("path", "model"), [("/models/tuned", "tuned"), ("", "tiny")])
def test_text_generation(server, client, path, model):
    generate, expected = client(path).text_generation, completed(server, model)
    assert generate(TEXT, max_new_tokens=12) == expected
    assert generate(TEXT, max_new_tokens=12, return_full_text=True) == TEXT + expected
    assert "".join(generate(TEXT, max_new_tokens=12, stream=True)) == expected


def test_text_generation_takes_the_shape_that_is_no_list(server, client):
    assert client("/models/phi").text_generation(TEXT, max_new_tokens=12, do_sample=False) == completed(server, "phi")


def test_details(client, base):
    options = {"max_new_tokens": 12, "details": True, "top_n_tokens": 3, "seed": 7, "do_sample": True}
    generate = client("/models/tiny").text_generation
    whole = generate(TEXT, decoder_input_details=True, **options)
    details, prompt = whole.details, AutoTokenizer.from_pretrained(base).encode(TEXT)
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 12, 7)
    assert [token.id for token in details.prefill] == prompt
    assert "".join(token.text for token in details.prefill) == f"<s>{TEXT}"
    first, *tokens = details.prefill + details.tokens
    assert first.logprob is None
    expected = oracle.distributions(oracle.load(base), [first.id, *(token.id for token in tokens)])
    logprobs = [expected[position, token.id].item() for position, token in enumerate(tokens)]
    assert oracle.distance([token.logprob for token in tokens], logprobs) <= oracle.EXACT
    best = expected[len(prompt) - 1 : -1].topk(3).indices.tolist()
    assert [[token["id"] for token in top] for top in details.top_tokens] == best

    *events, last = stream = list(generate(TEXT, stream=True, **options))
    assert [(event.index, event.token.id) for event in stream] == list(enumerate((t.id for t in details.tokens), 1))
    assert [[token.id for token in event.top_tokens] for event in stream] == best
    assert all(event.generated_text is None and event.details is None for event in events)
    assert "".join(event.token.text for event in stream) == last.generated_text == whole.generated_text
    assert (last.details.finish_reason, last.details.input_length) == ("length", len(prompt))
    assert generate(TEXT, **options).details.prefill == []


def test_the_client_understands_our_errors(client):
    with pytest.raises(errors.ValidationError, match="`watermark` is not supported"):
        client("/models/tiny").text_generation(TEXT, watermark=True)
    with pytest.raises(errors.TextGenerationError, match="'nobody' does not exist"):
        client("/models/nobody").text_generation(TEXT)


@pytest.mark.parametrize(("path", "model"), [("/models/team/set", "team/set"), ("", "tiny")])
def test_chat_completion(server, client, path, model):
    chat, expected = client(path).chat_completion, chatted(server, model)
    assert chat(HELLO, **GREEDY).choices[0].message.content == expected
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chat(HELLO, stream=True, **GREEDY)) == expected
