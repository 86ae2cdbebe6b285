import pytest

import preheat
from preheat._errors import AccessError, IntegrityError, NotCachedError, OriginError, TransientError
from preheat._manifest import Snapshot
from preheat._spans import Spans
from preheat._transfer import CallContext, retry
from preheat._transfer.host_queue import HostQueue
from preheat._transfer.readers import Readers
from preheat._transfer.request import RangeRequest
from preheat._transfer.transfer import Transfer
from tests.transfer.parts import BLOCKS, DATA, FILE, Partial, Whole, present, wanted


class Stepped(Transfer):
    """A transfer whose requests run in the test's thread, one at a time and with no delay."""

    def __init__(self, *readers, known=False):
        self.file, self.waiting = wanted(*readers, known=known), []
        snapshot = Snapshot("model", "revision", (FILE,))
        super().__init__([self.file], Readers(snapshot, readers[-1]), None, CallContext())
        self.waiting.append(RangeRequest(self, self.file, 0, 400, 0))

    def submit(self, request, delay=0.0):
        self.waiting.append(request)

    def fail(self, error):
        raise error

    def step(self):
        request = self.waiting.pop(0)
        request.run(HostQueue(request.choose()[0].host), memoryview(bytearray(64)))

    def finish(self):
        for _ in range(30):
            if self.waiting:
                self.step()
        assert (self.waiting, present(self.file)) == ([], [(0, 400)])


@pytest.mark.parametrize(("size", "end"), [(1, 100), (100, 100), (299, 200)])
def test_it_is_cut_between_blocks_and_keeps_at_least_one(size, end):
    [request] = Stepped(Whole()).waiting
    rest = request.cut(size)
    assert (request.end, rest.start, rest.end, rest.position) == (end, end, 400, end)
    assert rest.cut(400) is None


@pytest.mark.parametrize(
    ("have", "asked"),
    [([0], [(100, 400)]), ([1, 3], [(0, 100), (200, 300)]), ([0, 1, 2, 3], [])],
)
def test_it_narrows_to_what_is_still_missing(have, asked):
    transfer = Stepped(origin := Whole())
    for block in (BLOCKS[index] for index in have):
        transfer.file.mirror.put([block], DATA[block.offset :][:100])
    transfer.finish()
    assert origin.asked == asked


def test_it_waits_for_anothers_claim_and_fetches_nothing_that_the_other_brought():
    transfer, released = Stepped(origin := Whole()), []
    mirror = transfer.file.mirror
    mirror.claim, mirror.release = lambda *span: False, lambda *span: released.append(span)
    transfer.step()
    assert (origin.asked, released, len(transfer.waiting)) == ([], [], 1)

    def claim(start, end):  # the other marks and lets go just before
        mirror.put(BLOCKS[:2], DATA[:200])
        return True

    mirror.claim = claim
    transfer.finish()
    assert (origin.asked, released) == ([(200, 400)], [(0, 400)])


def test_a_claim_whose_holder_has_gone_silent_is_ignored(monkeypatch):
    monkeypatch.setattr(retry, "SILENCE", -1)
    transfer = Stepped(origin := Whole())
    transfer.file.mirror.claim = lambda *span: False
    transfer.finish()
    assert origin.asked == [(0, 400)]


@pytest.mark.parametrize("fault", [{"drop": 150}, {"end": 150}])
def test_it_resumes_inside_a_block(fault):
    Stepped(origin := Whole(fault), known=True).finish()
    assert origin.asked == [(0, 400), (150, 400)]


def test_a_wrong_block_is_asked_for_again_from_its_start():
    Stepped(origin := Whole({"flip": 110}), known=True).finish()
    assert origin.asked == [(0, 400), (100, 400)]


@pytest.mark.parametrize(
    ("fault", "times", "error"),
    [
        ({"flip": 10}, retry.MISMATCHES, IntegrityError),
        (TransientError("No."), retry.ATTEMPTS, OriginError),
        (AccessError("No."), 1, AccessError),
    ],
)
def test_the_last_reader_is_given_up_on_in_the_end(fault, times, error):
    transfer = Stepped(origin := Whole(*[fault] * 30), known=True)
    with pytest.raises(error):
        transfer.finish()
    assert (len(origin.asked), present(transfer.file)) == (times, [])


def test_each_block_comes_from_the_best_reader_that_has_it():
    readers = Partial([(200, 300)]), Partial([(100, 400)]), Whole()
    Stepped(*readers).finish()
    assert [it.asked for it in readers] == [[(200, 300)], [(100, 200), (300, 400)], [(0, 100)]]


def test_what_a_reader_has_is_asked_anew_for_each_request():
    transfer = Stepped(peer := Partial([(0, 100)]), origin := Whole())
    transfer.step()
    peer.spans = Spans([(0, 300)])
    transfer.finish()
    assert (peer.asked, origin.asked) == ([(0, 100), (100, 300)], [(300, 400)])


def test_a_block_that_no_reader_has_is_an_error():
    with pytest.raises(NotCachedError):
        Stepped(Partial([(0, 300)])).finish()


@pytest.mark.parametrize("fault", [{"drop": 150}, {"flip": 150}])
def test_a_reader_that_fails_is_passed_over_and_its_half_block_is_not_used(fault):
    transfer = Stepped(peer := Partial([(0, 400)], fault), origin := Whole(), known=True)
    with pytest.warns(preheat.PreheatWarning, match="Going on from"):
        transfer.finish()
    assert (peer.asked, origin.asked) == ([(0, 400)], [(100, 400)])


def test_a_reader_that_ignores_range_sweeps_up_the_file_in_one_request():
    transfer = Stepped(origin := Whole({"start": 0, "end": 400}))
    transfer.submit(transfer.waiting[0].cut(100))
    transfer.finish()
    assert origin.asked == [(0, 100), (0, 400)]
