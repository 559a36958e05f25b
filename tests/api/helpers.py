"""What the dialects' tests share. The biases steer a random model, which can't be asked to call a tool."""

import json
from typing import Literal

import pydantic

from tests.support.families import FIRST_ADDED
from tests.support.tokenizers import END, EOS

ASK = [{"role": "user", "content": "Is it warm?"}]

# As keys of `logit_bias`. Every family has the first, and Hermes and Phi-4 have them all.
OPENER, CLOSER, THINK, END_THINK = (str(FIRST_ADDED + offset) for offset in range(4))
OPENS = {OPENER: 100}
OPENS_AGAIN = OPENS | {CLOSER: 50}
ENDS = {str(EOS): 50, str(END): 50, "64": 5}  # and "]"
NO_THOUGHT = {THINK: -100, "31": -20}  # the tag, and its first character


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    hourly: bool


def named_events(server, route, **body):
    """Of a stream in which each event is named for its type."""
    response = server.post(route, stream=True, **body)
    assert response.status_code == 200, response.text
    frames = [frame.split("\n") for frame in response.text.split("\n\n")[:-1] if not frame.startswith(":")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events
