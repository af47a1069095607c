"""The interpreter fails programs that race and no others, and combines masks as compiled code does."""

import pytest

from execution.devices.programs import FIRST_LINE, outcomes

ADD = "tl.store(out + lanes, tl.load(out + lanes) + own)"
PART = "tl.store(parts + pid * 8 + lanes, own)"
TOTAL = "tl.store(out + lanes, tl.sum(tl.load(parts + tl.arange(0, 4)[:, None] * 8 + lanes), 0))"
TAKE, FREE = "while tl.atomic_cas(flags, 0, 1) == 1:\n    pass", "tl.atomic_xchg(flags, 0)"
SUMS = [52.0, 56.0, 60.0, 64.0, 68.0, 72.0, 76.0, 80.0]
BARRIER = "tl.atomic_add(flags + {0}, 1)\nwhile flag_of(flags + {0}) <= last:\n    pass"


def chain(wait, signal, neighbour="pid - 1", first="0", final="last"):
    """Each program adds its neighbour's sum to its own, and hands that on."""
    return (
        f"other = {neighbour}\nif pid != {first}:\n    {wait}\n    own += tl.load(parts + other * 8 + lanes)\n"
        f"{PART}\n{signal}\nif pid == {final}:\n    tl.store(out + lanes, own)"
    )


SPIN, SIGNAL = "while tl.atomic_cas(flags + other, 1, 1) != 1:\n        pass", "tl.atomic_xchg(flags + pid, 1)"
SUMMING = {
    "atomics": "tl.atomic_add(out + lanes, own)",
    "zeros stored over zeros": "if pid == 0:\n    tl.store(out + lanes, 0.0)\ntl.atomic_add(out + lanes, own)",
    "lock": f"{TAKE}\n{ADD}\n{FREE}",
    "lock freed by a store": f"{TAKE}\n{ADD}\ntl.store(flags, 0)",
    "lock with a count": f"""{TAKE}
if tl.load(flags + 1) == 0:
    tl.atomic_xchg(flags + 1, 1)
else:
    own += tl.load(out + lanes)
tl.store(out + lanes, own)
{FREE}""",
    "ticket": f"{PART}\nif tl.atomic_add(flags, 1) == last:\n    {TOTAL}\n    tl.store(flags, 0)",
    "relaxed ticket": f'{PART}\nticket = tl.atomic_add(flags, 1, sem="relaxed")\nif ticket == last:\n    {TOTAL}',
    "tickets in two rounds": f"""{PART}
if tl.atomic_add(flags + 1 + pid // 2, 1) == 1:
    if tl.atomic_add(flags, 1) == 1:
        {TOTAL}""",
    "look-back": chain(SPIN, SIGNAL),
    "volatile flag": chain("while flag_of(flags + other) == 0:\n        pass", "tl.store(flags + pid, 1)"),
    "flag that is first read outside its loop": chain(
        "seen = tl.load(flags + other)\n    while seen == 0:\n        seen = flag_of(flags + other)", SIGNAL
    ),
    "stream-K": chain(SPIN, SIGNAL, "pid + 1", "last", "0"),
    "grid barrier": f"{PART}\n{BARRIER.format(0)}\n{TOTAL}",
}
HARMLESS = {
    "one value": "tl.store(out, 1.0)",
    "one value, read back": "tl.store(parts, 1.0)\ntl.store(out + pid, tl.load(parts))",
    "one last value": "tl.store(out, 2.0)\ntl.store(out, 1.0)",
    "overlapping clamps in place": "tl.store(out + pid + lanes, tl.maximum(tl.load(out + pid + lanes), 1.0))",
    "the value that was there": "tl.store(x + lanes, tl.load(x + lanes))",
    "lanes of one program": "tl.store(out + pid + lanes * 0, own)",
    "interleaved columns": "tl.store(out + lanes * 4 + pid, tl.load(out + lanes * 4 + pid) + own)",
    "bytes of one word": "tl.store(flags.to(tl.pointer_type(tl.int8)) + pid, pid + 1)",
    "masked lanes": "tl.store(out + lanes, own, lanes == pid)",
    "a look before an atomic": "if tl.load(flags) < pid:\n    tl.atomic_max(flags, pid)",
    "scatter, colliding": "tl.store(out + lanes, own)",
}
RACING = {
    "sum": ADD,
    "sum, colliding": ADD,
    "volatile sum, colliding": "tl.store(flags, flag_of(flags) + 1)",
    "sum after an unrelated atomic": f"tl.atomic_add(flags, 1)\n{ADD}\ntl.atomic_add(flags, 1)",
    "sum in a while loop": f"step = 0\nwhile step < 2:\n    {ADD}\n    step += 1",
    "maximum": "tl.store(out, tl.maximum(tl.load(out), tl.max(own)))",
    "scatter": "tl.store(out + lanes, own)",
    "shared scratch": "tl.store(parts + lanes, own)\ntl.store(out + pid * 8 + lanes, tl.load(parts + lanes))",
    "shift in place": "tl.store(x + pid * 8 + lanes, tl.load(x + pid * 8 + lanes + 1))",
    "first program sets the start": "if pid == 0:\n    tl.store(out + lanes, 1.0)\ntl.atomic_add(out + lanes, own)",
    "last by its number": f"{PART}\ntl.atomic_add(flags, 1)\nif pid == last:\n    {TOTAL}",
    "ticket too early": f"ticket = tl.atomic_add(flags, 1)\n{PART}\nif ticket == last:\n    {TOTAL}",
    "load before the lock": f"own += tl.load(out + lanes)\n{TAKE}\ntl.store(out + lanes, own)\n{FREE}",
    "lock freed too early": f"{TAKE}\n{FREE}\n{ADD}",
    "a lock each": f"flags += pid\n{TAKE}\n{ADD}\n{FREE}",
    "look-back with no wait": chain("pass", SIGNAL),
    "a word over another's byte": """if pid == 0:
    tl.store(flags.to(tl.pointer_type(tl.int8)) + 2, 1)
if pid == 1:
    tl.store(flags, 7)""",
}
LOW, ALL, NONE = [1.0] * 3 + [0.0] * 5, [1.0] * 8, [0.0] * 8
MASKS = {
    "(lanes < 3) & (pid >= 0)": LOW,
    "(pid.to(tl.int64) >= 0) & (lanes < 3)": LOW,
    "(lanes < 3) | (tl.load(x) < 0)": LOW,
    "(tl.load(x).to(tl.bfloat16) > 0) ^ (lanes >= 3)": LOW,
    "~(pid < 0) & ~(lanes >= 3)": LOW,
    "~((pid < 0) | (lanes >= 3))": LOW,
    "(pid >= 0) & (last > 0) & (lanes < 3)": LOW,
    "(pid >= 0) == (lanes < 3)": LOW,
    "yes & (lanes < 3)": LOW,
    "(YES & (lanes < 3)).to(tl.int1)": LOW,
    "NO | (lanes < 3) & True": LOW,
    "tl.where(pid >= 0, lanes < 3, pid < 0)": LOW,
    "lanes < 3 and lanes >= 0": LOW,
    "lanes < 1 or NO or lanes < 3": LOW,
    "not lanes >= 3": LOW,
    "(pid < 0 and lanes < 3).reshape(8)": NONE,
    "NO and tl.load(None)": NONE,
    "pid >= 0": ALL,
    "lanes <= tl.reduce((tl.minimum(own, 3.0), lanes), 0, larger)[1]": LOW,
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    masked = {mask: f"if pid == 0:\n    tl.store(out + lanes, 1.0, {mask})" for mask in MASKS}
    barriers = {"two barriers": f"{BARRIER.format(0)}\n{BARRIER.format(1)}"}
    return outcomes(SUMMING | HARMLESS | RACING | masked | barriers, tmp_path_factory.mktemp("programs"))


@pytest.mark.parametrize("name", SUMMING)
def test_programs_that_are_ordered_add_up(found, name):
    assert found[name] == SUMS


@pytest.mark.parametrize("name", HARMLESS)
def test_what_any_order_gets_right_is_no_race(found, name):
    assert isinstance(found[name], list), found[name]


@pytest.mark.parametrize("name", RACING)
def test_a_race_is_found(found, name):
    assert str(found[name]).startswith("two programs race on")


def test_a_race_names_the_element_the_programs_and_their_lines(found):
    assert found["last by its number"] == (
        f"two programs race on element 0 of parts: program 0 writes it at v1.py:{FIRST_LINE} "
        f"and program 3 reads it at v1.py:{FIRST_LINE + 3}, in either order"
    )


def test_programs_that_have_to_take_turns_need_a_gpu(found):
    assert found["two barriers"].startswith("needs a GPU: programs that all have to run at once")


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_is_that_of_compiled_code(found, mask):
    assert found[mask] == MASKS[mask]
