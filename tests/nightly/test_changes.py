import pytest

from kernelmill.benchmark.changes import compare, direction
from kernelmill.records.night import Figure, OpNight, VersionNight


def figure(us, spread=0.01, card="a", eager=100.0):
    return Figure(value=us, low=us * (1 - spread), high=us * (1 + spread), card=card, eager=eager)


class Nights:
    def __init__(self):
        self.last, self.count, self.retimed = None, 0, []

    def add(self, times, again=(), card="a", eager=100.0, **circumstances):
        """`times` has None for a wrong version. `again` is what each re-timing finds; left out, the same."""
        self.count += 1
        known = {"kernel": "k", "Triton": "3.6"} | circumstances
        versions = {
            name: VersionNight(
                verdict="passed", circumstances=known, figures={"N=1": figure(us, card=card, eager=eager)}
            )
            if us
            else VersionNight(verdict="wrong", reason="off", circumstances=known)
            for name, us in times.items()
        }
        winner = min((name for name in times if times[name]), key=times.get, default=None)
        tonight = OpNight(night=str(self.count), op="add", basis="time", winner=winner, versions=versions)
        found = iter(again)

        def retime(version, workloads):
            self.retimed.append(version)
            return {workload: figure(next(found, times[version]), card=card, eager=eager) for workload in workloads}

        self.last = compare(self.last, tonight, {"N=1": 1}, 0.05, retime)
        return [(change.kind, change.version) for change in self.last.changes]


@pytest.fixture
def nights():
    started = Nights()
    assert started.add({"v1": 100, "v2": 200}) == []
    return started


@pytest.mark.parametrize(
    ("after", "way"),
    [
        (figure(110), 1),
        (figure(90), -1),
        (figure(104), 0),  # significant, but small
        (figure(110, spread=0.2), 0),  # large, but not significant
        (figure(110, eager=110), 1),  # on the same GPU eager torch is no excuse
        (figure(110, card="b", eager=110), 0),  # a slower GPU
        (figure(100, card="b", eager=80), 0),  # a faster torch
        (figure(110, card="b"), 1),
        (figure(110, card="b", eager=None), 0),
    ],
)
def test_a_change_has_to_be_significant_large_and_not_the_cards(after, way):
    assert direction(figure(100), after, 0.05) == way


def test_a_regression_is_timed_again_and_reported_once_with_what_changed(nights):
    assert nights.add({"v1": 110, "v2": 200}, kernel="edited", Triton="3.7") == [("slower", "v1")]
    (change,) = nights.last.changes
    assert (change.what, change.causes) == ("N=1: 100.0 -> 110.0 us (+10%)", ["the kernel", "Triton 3.6 -> 3.7"])
    assert nights.retimed == ["v1", "v1"]
    assert nights.add({"v1": 110, "v2": 200}) == []


@pytest.mark.parametrize(("first", "again"), [(120, [101]), (120, [120, 99]), (80, [100]), (120, [80, 80])])
def test_what_does_not_repeat_is_neither_reported_nor_remembered(nights, first, again):
    assert nights.add({"v1": first, "v2": 200}, again) == []
    assert nights.add({"v1": 100, "v2": 200}) == []


def test_small_steps_add_up(nights):
    assert [nights.add({"v1": us, "v2": 200}) for us in (102, 104, 106)] == [[], [], [("slower", "v1")]]
    assert nights.last.changes[0].since == "1"


@pytest.mark.parametrize(
    ("usual", "slower"),
    [((100, None), (300, None)), ((100, 100), (120, 120)), ((96, 100), (104, 100))],
    ids=["no eager time", "a driver that slows both", "a faster card"],
)
def test_a_second_night_on_a_new_card_is_held_against_its_first(nights, usual, slower):
    assert nights.add({"v1": usual[0]}, card="b", eager=usual[1]) == []
    assert nights.add({"v1": slower[0]}, card="b", eager=slower[1]) == [("slower", "v1")]
    assert (nights.last.changes[0].since, nights.last.changes[0].causes) == ("2", [])


def test_a_regression_is_not_reported_again_on_each_card_and_marks_do_not_pile_up(nights):
    for card in "bcdefg":
        assert nights.add({"v1": 100}, card=card) == []
    assert [mark.figure.card for mark in nights.last.versions["v1"].marks["N=1"]] == list("aefg")
    assert nights.add({"v1": 120}, card="b") == [("slower", "v1")]
    assert nights.last.changes[0].causes == ["another GPU"]
    assert [nights.add({"v1": 120}, card=card) for card in "ag"] == [[], []]


def test_a_new_environment_is_named_only_if_nothing_else_explains_it(nights):
    nights.add({"v1": None}, environment="2", Triton="3.7")
    assert nights.last.changes[0].causes == ["Triton 3.6 -> 3.7"]
    nights.add({"v1": 100}, environment="3", Triton="3.7")
    assert nights.last.changes[0].causes == ["the image's content, NumPy or kernelmill itself"]


def test_a_kernel_that_is_mended_is_held_against_its_old_time(nights):
    assert nights.add({"v1": None, "v2": 200}) == [("wrong", "v1"), ("winner", "v2")]
    assert nights.add({"v1": None, "v2": 200}) == []
    assert nights.add({"v1": 150, "v2": 200}) == [("mended", "v1"), ("slower", "v1"), ("winner", "v1")]


def test_only_a_clear_win_changes_the_winner(nights):
    assert nights.add({"v1": 100, "v2": 200, "v3": 98, "v4": None}) == [("rejected", "v4")]
    assert nights.add({"v1": 100, "v2": 200, "v3": 98, "v5": 90}) == [("winner", "v5")]
    assert nights.last.changes[0].causes == ["v5 is new"]
    assert not nights.last.changes[0].is_regression
