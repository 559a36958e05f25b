"""The reply shapes, on texts that a random model would never write."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.manifest import Endpoint, Manifest
from gateway.core.calls import Delta, Echo, ScoredToken, Token, Usage
from gateway.core.errors import GenerationFailed
from gateway.wire.huggingface import HandlerExchange


def exchange(body, **endpoint):
    return HandlerExchange(body, Manifest(endpoint=Endpoint(**endpoint)))


def whole(made, delta):
    return json.loads(msgspec.json.encode(made.whole([delta], Usage())))


def events(data):
    return [json.loads(line.removeprefix(b"data: ")) for line in data.split(b"\n\n")[:-1]]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("6*7=<<6*7=42>>42\n#### 42", 42),
        ("#### 7\n#### 8\nor 9", 7),
        ("####18 eggs, in 3 boxes", 18),
        ("#### Step 1\nAdd 2.\n#### 5\n6", 5),
        ("So 12 in all.\n####", 12),
        ("#### **$1,234,567.50** for 2", 1234567.5),
        ("#### -3 or 4", -3),
        ("He owes -$20.", -20),
        ("It is 5, then 1,200.", 1200),
        ("Sizes 1,2,3", 3),
        ("It is 2.5.", 2.5),
        ("It is 18.00.", 18),
        ("about .5", 0.5),
        ("It ends.5 are left", 5),
        ("pages 10-12", 12),
        ("Agent 007", 7),
        ("#### -0.0", 0),
        ("#### 123456789012345678901234567890", 123456789012345678901234567890),
        ("I don't know. Really...", None),
        ("#### .", None),
        ("", None),
    ],
)
def test_the_answer(text, answer):
    made = exchange({"inputs": "Is it 99?"}, reply="answer")
    [body] = whole(made, Delta(0, text, finish="stop"))
    formatted = "No answer found" if answer is None else f"#### {answer}"
    assert body == {"question": "Is it 99?", "full_response": text, "answer": answer, "formatted_answer": formatted}
    assert type(body["answer"]) is type(answer)


def test_the_answer_is_never_taken_from_the_prompt():
    made = exchange({"inputs": "#### 99", "return_full_text": True}, reply="answer")
    [body] = whole(made, Delta(0, " No.", finish="stop", echo=Echo("#### 99", [])))
    assert (body["full_response"], body["answer"]) == ("#### 99 No.", None)


@given(st.lists(st.text(" \na", max_size=3), min_size=1, max_size=6), st.booleans(), st.booleans())
def test_a_stream_adds_up_to_the_whole_text(texts, strip, full):
    scored = [ScoredToken(Token(5, b"x", -1.0, False), [], 0)]
    deltas = [Delta(0, text, scored) for text in texts]
    deltas[0].echo, deltas[-1].finish = Echo(" p ", []), "length"
    trim = str.strip if strip else str
    expected = trim(" p " * full + "".join(texts))

    def streamed(reply):
        made = exchange({"inputs": " p ", "stream": True, "return_full_text": full}, reply=reply, strip=strip)
        assert whole(made, Delta.joined(deltas)) in ({"generated_text": expected}, [{"generated_text": expected}])
        return events(made.opening() + made.pieces(deltas) + made.closing(Usage()))

    assert "".join(event["generated_text"] for event in streamed("generated_text")) == expected
    tokens = streamed("generated_text_list")
    assert "".join(event["token"]["text"] for event in tokens) == trim("".join(texts))
    assert [event["generated_text"] for event in tokens] == [None] * (len(texts) - 1) + [expected]


@pytest.mark.parametrize(("held", "special"), [("", True), ("sto", False)])
def test_text_that_was_held_back_is_not_marked_special(held, special):
    made = exchange({"inputs": "p", "stream": True})
    made.pieces([Delta(0, held, [ScoredToken(Token(1, b"</s>", -1.0, True), [], 0, True)], "stop")])
    [event] = events(made.closing(Usage()))
    assert event["token"] == {"id": 1, "text": held, "logprob": -1.0, "special": special}


def test_a_failure_in_a_stream():
    failure = exchange({"inputs": "p", "stream": True}).failure(GenerationFailed("Overflow."))
    assert events(failure) == [{"error": "Overflow.", "error_type": "generation"}]
