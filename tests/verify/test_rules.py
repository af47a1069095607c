"""What a verdict means, on ops and answers that are written in torch."""

import pytest

from verify.in_torch import cases_of, first_objection, harness_for

X = {"x": {"shape": ["M", "N"]}}
LOGITS = {"x": {"shape": ["M", "N"], "values": "logits"}}
WIDE = {"M": 32, "N": 2048}
EXPERTS = {"sizes": {"M": 32, "N": 16}, "axes": {"N": {"min": 8, "multiple_of": 4}}}
POOLED = {
    "inputs": {"x": {"shape": ["M", "N"]}, "n": {"shape": ["M"], "dtype": "int32", "values": {"range": [0, "N"]}}},
    "sizes": {"M": 8, "N": 64},
}
WRITES = {
    "inputs": {
        "y": {"shape": ["S", "N"]},
        "x": {"shape": ["M", "N"]},
        "at": {"shape": ["M"], "values": {"index": "S"}},
    },
    "sizes": {"S": 16, "M": 16, "N": 8},
    "mutates": ["y"],
}
INSIDE = "inside = torch.arange(x.shape[1]) < n[:, None]"
SCALED = "x = x.float(); top = x.abs().amax(-1, keepdim=True).clamp(min=1e-9)"
FIRST_K = "at = x.float().sort(dim=-1, descending=True, stable=True).indices[:, :4]"
LAST_K = "at = x.shape[1] - 1 - x.float().flip(-1).sort(dim=-1, descending=True, stable=True).indices[:, :4]"
TWICE = "v = x.topk(4).values; at = (x[:, None] == v[..., None]).byte().argmax(-1)"
GROUPS = "g = s.unflatten(1, (4, -1)); best = g.amax(-1)"
IN_GROUPS = "s = g.masked_fill(torch.ones_like(best).scatter(1, kept, 0).bool()[..., None], -1).flatten(1)"
CHUNKS = (
    "first, last = zip(*(each.float().tensor_split(2) for each in (q, k, v)));"
    "inner = lambda q, k, v: (q @ k.T).tril().bfloat16().float() @ v;"
    "state = (first[1].T @ first[2]).bfloat16().float()"
)
STATISTIC = {"shape": ["N"], "dtype": "float32", "layout": "contiguous"}
BATCH_NORM = "y = x.float(); mean.lerp_(y.mean(0), 0.1)"
NORMED = "((y - y.mean(0)) * (y.var(0, correction=0) + 1e-5).rsqrt()).to(x.dtype)"
FP8 = ".to(torch.float8_e4m3fn)"

# Each op: its spec, its reference, answers that are right, and wrong ones with a word of their reason.
OPS = {
    "relu": (
        {"inputs": X},
        "x.relu()",
        ["x.where(~(x < 0), 0)"],
        {"x.where(x > 0, 0)": "loses a NaN"},
    ),
    "relu of finite values": ({"inputs": {"x": X["x"] | {"finite": True}}}, "x.relu()", ["x.where(x > 0, 0)"], {}),
    "a running mean": (
        {"inputs": X | {"beta": 0.999}, "dtypes": ["float32"]},
        "(1 - beta) * x",
        ["(1 - torch.tensor(beta)) * x"],
        {"(1 - torch.tensor(beta)) * x * 1.0001": "off"},
    ),
    "a running mean with its own beta": (
        {"inputs": X, "dtypes": ["float32"]},
        "(1 - 0.999) * x",
        ["(1 - torch.tensor(0.999)) * x"],
        {"(1 - torch.tensor(0.999)) * x * 1.0001": "off"},
    ),
    "a literal": ({"inputs": X, "dtypes": ["float32"]}, "0.001 * x", [], {"(1 - torch.tensor(0.999)) * x": "off"}),
    "nan_to_num": ({"inputs": X}, "x.nan_to_num()", ["x.where(x == x, 0)"], {"x + 0": "with one NaN"}),
    "a length": (
        POOLED,
        f"{INSIDE}; x.float().where(inside, 0).sum(1)",
        [f"{INSIDE}; x.double().masked_fill(~inside, 0).sum(1).float()"],
        {f"{INSIDE}; (x.float() * inside).sum(1)": "where the reference ignores it"},
    ),
    "a length, by multiplying": (
        POOLED,
        f"{INSIDE}; (x.float() * inside).sum(1)",
        [f"{INSIDE}; x.float().where(inside, 0).sum(1)"],
        {f"{INSIDE}; (x.float().nan_to_num() * inside).sum(1)": "loses a NaN"},
    ),
    "argmax": (
        {"inputs": LOGITS},
        "x.argmax(-1)",
        ["x.float().max(-1).indices"],
        {"x.shape[1] - 1 - x.flip(-1).argmax(-1)": "tie", "x.nan_to_num(-1e9, neginf=-1e9).argmax(-1)": "NaN"},
    ),
    "argmax of computed values": (
        {"inputs": LOGITS},
        "(x / 3).argmax(-1)",
        ["x.shape[1] - 1 - x.flip(-1).argmax(-1)"],
        {"x[:, : max(x.shape[1] - 1, 1)].argmax(-1)": "values off"},
    ),
    "topk": (
        {"inputs": LOGITS, **EXPERTS},
        "x.topk(4)",
        [f"{FIRST_K}; x.gather(1, at), at", f"{LAST_K}; x.gather(1, at), at"],
        {f"{TWICE}; v, at": "values off", f"{FIRST_K}; x.gather(1, at).flip(1), at.flip(1)": "values off"},
    ),
    "topk in any order": (
        {"inputs": X, **EXPERTS},
        "x.topk(4, sorted=False)",
        [f"{LAST_K}; at = at.sort().values; x.gather(1, at), at"],
        {f"{LAST_K}; x.gather(1, at), at.sort().values": "values off"},
    ),
    "a stable sort": (
        {"inputs": X, **EXPERTS},
        "x.sort(dim=-1, descending=True, stable=True).indices[:, :4]",
        [f"{FIRST_K}; at"],
        {f"{LAST_K}; at": "values off"},
    ),
    "a router": (
        {"inputs": X, **EXPERTS},
        "p = x.softmax(-1); at = p.argsort(-1, descending=True)[:, :4]; p.gather(1, at), at.int()",
        [f"{LAST_K}; x.float().softmax(-1).gather(1, at).to(x.dtype), at.int()"],
        {f"{LAST_K}; x.softmax(-1).gather(1, at), at.sort().values.int()": "values off"},
    ),
    "a router with groups": (
        {"inputs": X, **EXPERTS},
        f"s = x.float().sigmoid(); {GROUPS}; kept = best.topk(2).indices; {IN_GROUPS}; s.topk(3)",
        [
            f"s = x.float().sigmoid(); {GROUPS}; kept = 3 - best.flip(1).sort(stable=True).indices[:, 2:]; {IN_GROUPS};"
            "v, at = s.sort(descending=True, stable=True); v[:, :3], at[:, :3]"
        ],
        {"x.float().sigmoid().topk(3)": "values off"},
    ),
    "a top-k mask": (
        {"inputs": X, **EXPERTS},
        "v, at = x.topk(4); torch.full_like(x, -torch.inf).scatter(1, at, v)",
        [f"{LAST_K}; torch.full_like(x, -torch.inf).scatter(1, at, x.gather(1, at))"],
        {"x.masked_fill(x < x.topk(4).values[:, -1:], -torch.inf)": "values off"},
    ),
    "writes that collide": (
        WRITES,
        "y[at] = x; None",
        ["y[at.flip(0)] = x.flip(0); None"],
        {"y.index_reduce_(0, at, x, 'mean', include_self=False); None": "values off"},
    ),
    "int8 with a zero point": (
        {"inputs": X},
        f"{SCALED}; ((x / (top / 127)).round() + 128).to(torch.uint8)",
        [f"{SCALED}; (x * (127 / top) + 128.5).floor().to(torch.uint8)"],
        {f"{SCALED}; (x * (127 / top) + 128).to(torch.uint8)": "values off"},
    ),
    "packed int4": (
        {"inputs": X, "axes": {"N": {"multiple_of": 2}}},
        f"{SCALED}; q = (x / (top / 7)).round().int() + 8; (q[:, ::2] | q[:, 1::2] << 4).byte()",
        [f"{SCALED}; q = (x * (7 / top) + 8.5).int(); (q[:, ::2] | q[:, 1::2] << 4).byte()"],
        {f"{SCALED}; q = (x * (7 / top) + 8.25).int(); (q[:, ::2] | q[:, 1::2] << 4).byte()": "values off"},
    ),
    "bins in int64": (
        {"inputs": X},
        "(x.float() * 9).long()",
        [],
        {"(x.float() * 9).floor().long()": "values off"},
    ),
    "a tie among inputs": (
        {"inputs": X},
        "x.sign().where(x.abs() >= 1, x.round())",
        [],
        {"x.sign().where(x.abs() > 1, x.trunc())": "values off", "x.sign().where(x != 0, 1)": "values off"},
    ),
    "float8": (
        {"inputs": X},
        f"{SCALED}; (x / (top / 448)){FP8}",
        [f"{SCALED}; (x * (448 / top)){FP8}"],
        {f"{SCALED}; ((x / (top / 448)).view(torch.int32) >> 20 << 20).view(torch.float32){FP8}": "values off"},
    ),
    "float8 and back": (
        {"inputs": X},
        f"{SCALED}; (x / (top / 448)){FP8}.float() * top",
        [f"{SCALED}; (x * (448 / top)){FP8}.float() * top"],
        {"448 * x.float()": "values off"},
    ),
    "a rounded intermediate": (
        {"inputs": X, "dtypes": ["bfloat16", "float16"]},
        "(x * 3.3).float().logsumexp(-1)",
        ["(x.double() * 3.3).logsumexp(-1).float()"],
        {"(x.double() * 3.4).logsumexp(-1).float()": ""},
    ),
    "int32": (
        {"inputs": X | {"y": X["x"]}, "dtypes": ["int32"]},
        "(x + y) // 2",
        ["((x.long() + y) // 2).int()"],
        {"((x.float() + y) / 2).floor().int()": "values off"},
    ),
    "bytes": (
        {"inputs": X, "dtypes": ["uint8"]},
        "((x >> 4) - 8).to(torch.int8)",
        ["(x.int() // 16 - 8).to(torch.int8)"],
        {"(x.to(torch.int8) >> 4) - 8": "values off", "(x.clamp(max=239) >> 4).to(torch.int8) - 8": "values off"},
    ),
    "an entropy": (
        {"inputs": {"x": X["x"] | {"values": "probabilities"}}},
        "torch.xlogy(x.float(), x.float()).sum(-1)",
        [],
        {"(x.float() * x.float().log()).sum(-1)": "zeros"},
    ),
    "softplus": (
        {"inputs": X},
        "F.softplus(x)",
        [],
        {"x.float().exp().log1p().to(x.dtype)": "", "x.where(x > 20, (x.float().exp() + 1).log().to(x.dtype))": ""},
    ),
    "an exponential that overflows float64": (
        {"inputs": X, "dtypes": ["float32"]},
        "x.exp().log1p() + x.exp() * (x < 0)",
        ["F.softplus(x) + x.exp().where(x < 0, 0)"],
        {"F.softplus(x)": "values off"},
    ),
    "a division by zero": (
        {"inputs": X, "dtypes": ["float32"]},
        "x / x.abs() + 1 / x.abs()",
        ["((x.double() + 1) / x.abs()).float()"],
        {"((x.double() + 1) / x.abs()).where(x != 0, 0).float()": "expected nan"},
    ),
    "an exponential": ({"inputs": X}, "x.exp()", [], {"x.exp().where((x < 710) | x.isnan(), 0)": "expected inf"}),
    "a matmul that is spelt out": (
        {"inputs": X | {"w": {"shape": ["N", 4]}}, "dtypes": ["bfloat16"]},
        "(x.float().sin()[..., None] * w.float()).sum(1)",
        ["x.float().sin().bfloat16().float() @ w.float()"],
        {"(x.float().sin() @ w.float()) * 1.03": ""},
    ),
    "a sum of products that is no matmul": (
        {"inputs": X, "dtypes": ["bfloat16"]},
        "(x.float().sin() * x.float()).sum(1)",
        [],
        {"(x.float().sin().bfloat16().float() * x.float()).sum(1)": "off"},
    ),
    "linear attention": (
        {"inputs": dict.fromkeys("qkv", X["x"]), "dtypes": ["bfloat16"], "sizes": {"M": 32, "N": 16}},
        "(q @ k.T).tril() @ v",
        [f"{CHUNKS}; torch.cat([inner(*first), inner(*last) + last[0] @ state]).bfloat16()"],
        {f"{CHUNKS}; torch.cat([inner(*first), inner(*last) + last[0] @ state * 1.04]).bfloat16()": ""},
    ),
    "batch norm": (
        {"inputs": X | {"mean": STATISTIC, "var": STATISTIC}, "axes": {"M": {"min": 2}}, "mutates": ["mean", "var"]},
        "F.batch_norm(x, mean, var, training=True)",
        [f"{BATCH_NORM}; var.lerp_(y.var(0), 0.1); {NORMED}"],
        {f"{BATCH_NORM}; var.lerp_(y.var(0, correction=0), 0.1); {NORMED}": "var", f"{BATCH_NORM}; {NORMED}": "var"},
    ),
    "an optional bias": (
        {"inputs": X | {"b": {"shape": ["N"], "optional": True}, "by": {"float": [1e-6, 1]}}},
        "x * by if b is None else x * by + b",
        [],
        {"x * by + (1 if b is None else b)": "b = None", "x * max(by, 1e-5) + (0 if b is None else b)": "by = 1e-06"},
    ),
}


def harness_of(op):
    keys, reference, *_ = OPS[op]
    return harness_for(body=reference, **({"sizes": WIDE} | keys))


@pytest.mark.parametrize("op", OPS)
def test_right_answers_pass_and_wrong_ones_do_not(op):
    harness, (_, _, right, wrong) = harness_of(op), OPS[op]
    cases = cases_of(harness, seed=list(OPS).index(op), every=6)
    for answer in None, *right:
        assert (answer, first_objection(harness, answer, cases)) == (answer, None)
    for answer, word in wrong.items():
        assert word in (first_objection(harness, answer, cases) or pytest.fail(f"{answer} passes"))
