"""The stream to a langcode kernel delivers every value once and in order, whatever packets are lost."""

import random
from collections import deque

import pytest

from langcode.jupyter._backends import control_stream
from langcode.jupyter._backends.control_stream import ControlStream


class End:
    def __init__(self):
        self.wire, self.got = deque(), []
        self.stream = ControlStream(self.wire.append, self.got.append)


def deliver(first, second, is_lost=lambda: False):
    while first.wire or second.wire:
        for sender, receiver in ((first, second), (second, first)):
            if sender.wire and (packet := sender.wire.popleft()) and not is_lost():
                receiver.stream.receive(packet)
                receiver.stream.flush()


@pytest.mark.parametrize("seed", range(20))
def test_values_arrive_once_and_in_order(seed, monkeypatch):
    monkeypatch.setattr(control_stream, "_PACKET_CHARS", 16)
    draw, ends = random.Random(seed), (End(), End())
    sent = [], []
    for number in range(100):
        side = draw.randrange(2)
        sent[side].append([number, "é\n\ud800" * draw.randrange(20)])
        ends[side].stream.add(sent[side][-1])
        ends[side].stream.flush()
        assert len(ends[side].wire) <= 8
        deliver(*ends, lambda: draw.random() < 0.2)
    ends[0].stream.greet()
    deliver(*ends)
    assert (ends[1].got, ends[0].got) == sent


def test_only_the_oldest_output_is_dropped_and_each_gap_is_marked():
    first, second = End(), End()
    for number in range(100):
        first.stream.add(number, None if number == 50 else "gap")
    first.stream.withdraw(first.stream.add("withdrawn"))
    first.stream.shorten(21)
    first.stream.flush()
    deliver(first, second)
    assert second.got == ["gap", 50, "gap", 98, 99]
    assert first.stream.waiting_chars == 0
