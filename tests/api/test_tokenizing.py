import pytest
from transformers import AutoTokenizer

TEXT = "Hello there , naïve 🙂<|end|>"
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": {"type": "object"}}}]


def post(server, route, **body):
    return server.http.post(route, json=body).raise_for_status().json()


def test_as_lm_eval_calls_them(server, base):
    own = AutoTokenizer.from_pretrained(base)
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["bos_token"], info["chat_template"]) == ("</s>", "<s>", own.chat_template)
    ids = post(server, "/tokenize", prompt=TEXT, add_special_tokens=False)["tokens"]
    assert ids == own.encode(TEXT, add_special_tokens=False)
    assert post(server, "/detokenize", tokens=ids) == {"prompt": TEXT}
    assert post(server, "/tokenize", prompt=TEXT, return_token_strs=True) == {
        "count": len(ids) + 1,
        "max_model_len": 200,
        "tokens": own.encode(TEXT),
        "token_strs": own.tokenize(TEXT, add_special_tokens=True),
    }
    assert post(server, "/tokenize", prompt="", add_special_tokens=False)["tokens"] == []
    assert post(server, "/detokenize", tokens=[]) == {"prompt": ""}


def test_each_model_has_its_own(server):
    marker = {"prompt": "<|eot_id|>", "add_special_tokens": False}
    assert post(server, "/models/math/tokenize", **marker)["count"] == 1 < post(server, "/tokenize", **marker)["count"]
    assert post(server, "/tokenize", model="math", **marker)["count"] == 1
    for url in ("/models/math/tokenizer_info", "/tokenizer_info?model=math"):
        assert "<|eot_id|>" in server.http.get(url).json()["chat_template"]


def test_messages_count_as_in_a_chat(server):
    chat = {"model": "hermes", "messages": [{"role": "user", "content": "Hello"}], "tools": TOOLS}
    usage = server.reply("chat/completions", max_tokens=1, **chat)["usage"]
    assert post(server, "/tokenize", add_special_tokens=False, **chat)["count"] == usage["prompt_tokens"]


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [400]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0]"),
    ],
)
def test_a_bad_request_names_its_field(server, route, body, param):
    response = server.http.post(route, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
