"""The ways in which people write numbers, truth values, dtypes and keys."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

# YAML 1.1 reads these as truth values, and YAML 1.2 as text.
SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
CONSTANTS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL", "None")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **{sign + word: float(f"{sign}inf") for sign in ("", "+", "-") for word in ("inf", ".inf", ".Inf", ".INF")},
    **dict.fromkeys(("nan", ".nan", ".NaN", ".NAN"), float("nan")),
}

_DIGITS = r"[0-9]+(_[0-9]+)*"
_INTEGER = rf"[-+]?({_DIGITS}|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)"
_DECIMAL = rf"[-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?[0-9]+)?"
NUMERAL = f"{_INTEGER}|{_DECIMAL}"

BYTES_OF = {
    "float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1,
    "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1,
}  # fmt: skip
DTYPE_PREFIXES = ("torch.", "tl.")
DTYPE_NAMES = {
    **{name: name for name in BYTES_OF},
    **{f"{short}{bits}": f"float{bits}" for short in ("fp", "f") for bits in (64, 32, 16)},
    **{f"i{bits}": f"int{bits}" for bits in (64, 32, 16, 8)},
    "bf16": "bfloat16", "fp8_e4m3fn": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2", "u8": "uint8",
    "double": "float64", "float": "float32", "half": "float16", "long": "int64", "int": "int32", "short": "int16",
}  # fmt: skip


def is_numeral(text: str) -> bool:
    return bool(re.fullmatch(NUMERAL, text))


def number_in(numeral: str) -> int | float:
    if re.fullmatch(r"[-+]?0[0-9_]+", numeral):  # octal to YAML 1.1, or the end of "1,024"
        raise ValueError(f"{numeral} begins with a zero: leave that out, and group digits as in 1_024, without commas")
    return int(numeral, 0) if re.fullmatch(_INTEGER, numeral) else float(numeral)


def whole(value: Any) -> Any:
    """`1e6` and `4096.0` as integers, where a float holds them exactly; anything else as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


def dtype_named(written: Any) -> str:
    name = str(written).strip().lower()
    for prefix in DTYPE_PREFIXES:
        name = name.removeprefix(prefix)
    if name in DTYPE_NAMES:
        return DTYPE_NAMES[name]
    close = dict.fromkeys(DTYPE_NAMES[word] for word in difflib.get_close_matches(name[:40], DTYPE_NAMES, n=3))
    if name.startswith(("fp8", "float8")):
        close = dict.fromkeys(dtype for dtype in BYTES_OF if dtype.startswith("float8"))
    advice = f"did you mean {' or '.join(close)}?" if close else f"use one of {', '.join(BYTES_OF)}"
    raise ValueError(f"{written!r:.80} is not a dtype; {advice}")


def closest(written: str, known: Iterable[str]) -> str | None:
    by_lower_case = {word.lower(): word for word in known}
    close = difflib.get_close_matches(written[:80].lower(), by_lower_case, n=1)
    return by_lower_case[close[0]] if close else None


def fix_for_key(written: str, known: Iterable[str]) -> str:
    """The end of a message on an unknown key; empty if nothing is likely."""
    if ":" in written:
        return "; put a space after the colon"
    if "=" in written:
        return "; write `key: value`, with a colon"
    if re.fullmatch(r"[0-9]{3}", written):
        return "; group digits as in 4_096, without commas"
    return f'; did you mean "{close}"?' if (close := closest(written, known)) else ""
