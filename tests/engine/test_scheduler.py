"""The engine over a runner that stores, in place of keys and values, all that they would depend on."""

import itertools
import logging

from hypothesis import event, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gateway.core.generation import GenerationRequest, Logprobs, SamplingParams
from gateway.engine.engine import Engine
from gateway.engine.pages import PagePool
from gateway.engine.runner import Limits, Outcome

STOP = 2


def next_token(tokens):
    return (sum(tokens) + len(tokens)) % 7 % 3


class FakeRunner:
    def __init__(self, limits):
        self.limits, self.memory = limits, {}
        self.faults = []  # not raised, for the engine would catch them
        self.fail_step, self.fail_request = False, None

    def run(self, chunks):
        self.expect(sum(chunk.end - chunk.start for chunk in chunks) <= self.limits.step_tokens, "over the budget")
        self.expect(len(chunks) <= self.limits.step_sequences, "too many sequences")
        if self.fail_step:
            raise RuntimeError("injected")
        written = set()
        for chunk in chunks:
            self.expect(chunk.start < chunk.end, "an empty chunk")
            for position in range(chunk.start, chunk.end):
                address, content = self.entry(chunk.sequence, position)
                self.expect(address not in written, "two writers")
                written.add(address)
                self.memory[address] = content
        return [self.outcome(chunk) for chunk in chunks]

    def outcome(self, chunk):
        sequence = chunk.sequence
        for position in range(chunk.end):
            address, content = self.entry(sequence, position)
            self.expect(self.memory.get(address) == content, "read another's page, or an unwritten one")
        if sequence.request.id == self.fail_request:
            return Outcome(error="injected")
        scored = [position for position in sequence.unscored if position < chunk.end]
        self.expect(all(position >= chunk.start for position in scored), "skipped a position to be scored")
        token = next_token(sequence.tokens) if chunk.samples else None
        return Outcome(token, prompt_logprobs=[Logprobs(position, []) for position in scored])

    def entry(self, sequence, position):
        page, offset = divmod(position, self.limits.page_size)
        long = len(sequence.tokens) > (self.limits.rope_border or 1e9)
        self.expect(long == sequence.long_rope, "the wrong RoPE factors")
        return (sequence.pages[page], offset), (sequence.request.adapter, long, tuple(sequence.tokens[: position + 1]))

    def release(self, sequence):
        if sequence.generated < sequence.params.max_tokens and sequence.tokens[-1] != STOP:
            event("a sequence lost its pages before its end")

    def expect(self, condition, fault):
        if not condition:
            self.faults.append(fault)


class Traffic(RuleBasedStateMachine):
    @initialize(
        page_size=st.integers(1, 4),
        tokens=st.integers(16, 40),
        step_tokens=st.integers(1, 24),
        step_sequences=st.integers(1, 6),
        rope_border=st.none() | st.integers(3, 12),
    )
    def start(self, page_size, tokens, **limits):
        self.runner = FakeRunner(Limits(pages=-(-tokens // page_size), page_size=page_size, **limits))
        self.engine = Engine(self.runner, self.runner.limits)
        self.ids, self.open = itertools.count(), {}
        logging.disable(logging.ERROR)

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=8),
        max_tokens=st.integers(0, 8),
        adapter=st.sampled_from([None, "a"]),
        score=st.booleans(),
        stops=st.booleans(),
        copies=st.integers(1, 3),
    )
    def submit(self, prompt, max_tokens, adapter, score, stops, copies):
        params = SamplingParams(max_tokens=max_tokens, score_prompt=score, stop_ids=frozenset([STOP] * stops))
        for _ in range(copies):
            request = GenerationRequest(next(self.ids), prompt, params, adapter)
            self.open[request.id] = request, list(prompt), []
            self.engine.submit(request)

    @rule(request_id=st.integers(0, 20))
    def cancel(self, request_id):
        self.engine.cancel(request_id)
        self.open.pop(request_id, None)

    @rule(count=st.integers(1, 6))
    def step(self, count=1):
        for _ in range(count):
            for reported in self.engine.step():
                self.receive(reported)

    @precondition(lambda self: self.open)
    @rule(whole_step=st.booleans())
    def fail(self, whole_step):
        self.runner.fail_step, self.runner.fail_request = whole_step, min(self.open)
        self.step()
        self.runner.fail_step, self.runner.fail_request = False, None

    def receive(self, reported):
        request, tokens, scores = self.open[reported.request]
        scores += [entry.chosen for entry in reported.prompt_logprobs]
        if reported.token is not None:
            assert reported.token == next_token(tokens)
            tokens.append(reported.token)
        if reported.error:
            assert self.runner.fail_step or self.runner.fail_request == request.id
        else:
            generated = len(tokens) - len(request.prompt)
            assert (reported.finish == "stop") == (reported.token in request.params.stop_ids)
            assert reported.finish != "length" or generated == request.params.max_tokens
            assert generated <= request.params.max_tokens
        if reported.finish:
            assert scores == list(range(len(request.prompt) - 1) if request.params.score_prompt else [])
        if reported.is_last:
            del self.open[request.id]

    @invariant()
    def no_page_is_lost_or_shared_wrongly(self):
        scheduler = self.engine.scheduler
        assert not self.runner.faults
        scheduler.pool.check(page for sequence in scheduler.running for page in sequence.pages)
        assert sorted(s.request.id for s in (*scheduler.running, *scheduler.waiting)) == sorted(self.open)

    def teardown(self):
        logging.disable(logging.NOTSET)
        if not hasattr(self, "engine"):
            return
        for _ in range(200 * len(self.open)):
            self.step()
        assert not self.open, "a request never ended"
        self.no_page_is_lost_or_shared_wrongly()
        assert self.engine.scheduler.pool.available == self.runner.limits.pages


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=300, stateful_step_count=40)


def test_pages_are_reused_before_new_ones_are_touched():
    pool = PagePool(1000)
    for _ in range(10):
        pages = pool.take(3)
        pool.release(pages)
    assert sorted(pages) == [0, 1, 2]


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    pool = PagePool(4)
    for keys in ([b"a1", b"a2"], [b"b1", b"b2"]):
        pages = pool.take(2)
        for page, key in zip(pages, keys, strict=True):
            pool.publish(page, key)
        pool.release(pages)
    pool.release(pool.take(0, pool.find([b"a1", b"a2"])))
    pool.take(1)
    assert (len(pool.find([b"a1", b"a2"])), len(pool.find([b"b1", b"b2"]))) == (2, 1)
