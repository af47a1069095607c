"""The kinds of argument that an op can take."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    StrictBool,
    StrictInt,
    Tag,
    model_validator,
)

from kernelmill.model import Model
from kernelmill.spec.binding import BATCH
from kernelmill.spec.expression import evaluate, is_relation, names_in
from kernelmill.spec.words import BYTES_OF, dtype_named, whole

DType = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2",
    "int64", "int32", "int16", "int8", "uint8", "bool",
]  # fmt: skip
WrittenDType = Annotated[DType, BeforeValidator(dtype_named)]
Whole = Annotated[StrictInt, BeforeValidator(whole)]
Finite = Annotated[float, Field(allow_inf_nan=False, strict=True)]


def _arithmetic(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value!r} is not a finite number")
    if isinstance(value, bool) or not isinstance(value, str | int | float) or is_relation(value):
        raise ValueError(f"{value!r} is not an axis name, a number or arithmetic on them")
    return str(whole(value))


Arithmetic = Annotated[str, BeforeValidator(_arithmetic)]
Extent = Annotated[str, BeforeValidator(lambda value: value if value == BATCH else _arithmetic(value))]


def _word_or_mapping(value: Any) -> str:
    return "<mapping>" if isinstance(value, dict | Model) else "<word>"


def _kind_of_values(value: Any) -> str:
    is_range = isinstance(value, Range) or (isinstance(value, dict) and "range" in value and "index" not in value)
    return "<range>" if is_range else _word_or_mapping(value)


class Index(Model):
    index: Arithmetic = Field(description="The values are indices below this.")
    also: list[Whole] = Field(default=[], description="Other values that turn up, such as an ignore_index.")
    unique: StrictBool = Field(default=False, description="No index occurs twice in the tensor.")
    sorted: StrictBool = Field(default=False, description="The values ascend along the last axis.")

    def bounds_at(self, sizes: Mapping[str, Any]) -> tuple[float, float]:
        return 0, int(evaluate(self.index, sizes)) - 1


class Range(Model):
    range: tuple[Arithmetic, Arithmetic] = Field(description="The lowest and the highest value. Both turn up.")
    sorted: StrictBool = Field(default=False, description="The values ascend along the last axis.")

    def bounds_at(self, sizes: Mapping[str, Any]) -> tuple[float, float]:
        return evaluate(self.range[0], sizes), evaluate(self.range[1], sizes)


class Order(Model):
    order: list[Whole] = Field(description="The dimensions as they lie in memory, outermost first.")


Values = Annotated[
    Annotated[Literal["real", "logits", "positive", "probabilities"], Tag("<word>")]
    | Annotated[Index, Tag("<mapping>")]
    | Annotated[Range, Tag("<range>")],
    Discriminator(_kind_of_values),
]
Layout = Annotated[
    Annotated[Literal["any", "rows", "contiguous"], Tag("<word>")] | Annotated[Order, Tag("<mapping>")],
    Discriminator(_word_or_mapping),
]


class Argument(Model):
    keyword: StrictBool = Field(default=False, description="Passes the input by name.")


class TensorInput(Argument):
    shape: list[Extent] = Field(description='Axes, integers or arithmetic on them. A leading "..." is any batch.')
    dtype: WrittenDType | None = Field(default=None, description="Left out, it follows the case's.")
    values: Values = Field(default="real", description="What the generated values are like.")
    layout: Layout = Field(default="any", description="The strides that a kernel has to take.")
    finite: StrictBool = Field(default=False, description="Promises that it holds no NaN, so none is planted.")
    optional: StrictBool = Field(default=False, description="It is None in some cases.")

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if BATCH in self.shape[1:]:
            raise ValueError(f'"{BATCH}" can only lead a shape')
        if isinstance(self.layout, Order):
            if BATCH in self.shape:
                raise ValueError(f'an order needs a fixed number of dimensions, but the shape has "{BATCH}"')
            if sorted(self.layout.order) != list(range(len(self.shape))):
                raise ValueError(f"order must name each of the dimensions 0 to {len(self.shape) - 1} once")
        if isinstance(self.values, Index) and self.dtype not in (None, "int64", "int32"):
            raise ValueError(f"an index is int64 or int32, not {self.dtype}")
        reach = 2**31 if self.dtype == "int32" else 2**63
        for marker in self.values.also if isinstance(self.values, Index) else ():
            if not -reach <= marker < reach:
                raise ValueError(f"also has {marker}, which {self.fixed_dtype} cannot hold")
        return self

    @property
    def names(self) -> list[str]:
        """The names that its shape and its values depend on."""
        parts = list(self.shape)
        if not isinstance(self.values, str):
            parts += [self.values.index] if isinstance(self.values, Index) else self.values.range
        return [name for part in parts if part != BATCH for name in names_in(part)]

    @property
    def fixed_dtype(self) -> DType | None:
        """None if it follows the case's."""
        return self.dtype or ("int64" if isinstance(self.values, Index) else None)

    def dtype_in(self, case_dtype: DType) -> DType:
        return self.fixed_dtype or case_dtype

    def shape_at(self, sizes: Mapping[str, Any], batch: Sequence[int]) -> list[int]:
        shape = list(batch) if BATCH in self.shape else []
        for extent in self.shape:
            if type(size := sizes.get(extent)) is int and size >= 0 and extent != BATCH:  # most are a bare axis
                shape.append(size)
            elif extent != BATCH:
                size = evaluate(extent, sizes)
                if size < 0 or size % 1 != 0:
                    raise ValueError(f'"{extent}" comes to {size}, which is not a size')
                shape.append(int(size))
        return shape

    def bounds_at(self, sizes: Mapping[str, Any], case_dtype: DType) -> tuple[float, float] | None:
        """Its lowest and highest value, as far as its dtype holds them. None if `values` is a word."""
        if isinstance(self.values, str):
            return None
        (low, high), dtype = self.values.bounds_at(sizes), self.dtype_in(case_dtype)
        if "float" in dtype:
            return low, high
        count = 2 if dtype == "bool" else 256 ** BYTES_OF[dtype]
        least = -count // 2 if dtype.startswith("int") else 0
        return math.ceil(max(low, least)), math.floor(min(high, least + count - 1))

    def objection(self, sizes: Mapping[str, Any], batch: Sequence[int], case_dtype: DType) -> str | None:
        """Why no values can be drawn at these sizes. Raises ValueError if it has no shape there."""
        count = math.prod(self.shape_at(sizes, batch))
        if not (count and (bounds := self.bounds_at(sizes, case_dtype))):
            return None
        if bounds[0] > bounds[1]:
            return f"no value: they would run from {bounds[0]} down to {bounds[1]}"
        if isinstance(self.values, Index) and self.values.unique and count > bounds[1] + 1:
            return f"{bounds[1] + 1} indices for {count} places, where none may occur twice"
        return None


class Constant(Argument):
    value: JsonValue = Field(description="Passed as it is.")

    @property
    def levels(self) -> list[JsonValue]:
        """The values worth trying; workloads take the first."""
        return [self.value]

    def allows(self, value: JsonValue) -> bool:
        return value == self.value


class Choice(Argument):
    choice: list[JsonValue] = Field(min_length=1, description="The values that cases vary between.")

    @property
    def levels(self) -> list[JsonValue]:
        return self.choice

    def allows(self, value: JsonValue) -> bool:
        return value in self.choice

    def as_listed(self, value: JsonValue) -> JsonValue:
        """Python takes 1, 1.0 and True for equal, but a kernel and torch need not."""
        equal = [listed for listed in self.choice if listed == value]
        return min(equal, key=lambda listed: type(listed) is not type(value), default=value)


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"the range runs from {bounds[0]} down to {bounds[1]}: put the lower end first")
    return bounds


class IntRange(Argument):
    bounds: Annotated[tuple[Whole, Whole], AfterValidator(_ascending)] = Field(
        alias="int", description="The lowest and the highest value."
    )

    @property
    def levels(self) -> list[JsonValue]:
        low, high = self.bounds
        return list(dict.fromkeys([low, high, min(low + 1, high), (low + high) // 2]))

    def allows(self, value: JsonValue) -> bool:
        return type(value) is int and self.bounds[0] <= value <= self.bounds[1]


class FloatRange(Argument):
    bounds: Annotated[tuple[Finite, Finite], AfterValidator(_ascending)] = Field(
        alias="float", description="The lowest and the highest value."
    )

    @property
    def levels(self) -> list[JsonValue]:
        """The ends, the middle, and two that divide the orders of magnitude between the ends."""
        low, high = self.bounds
        near, far = sorted(self.bounds, key=abs)
        near = near if low * high > 0 else far * 1e-6
        inner = [near * (far / near) ** share for share in (1 / 3, 2 / 3) if near] + [(low + high) / 2]
        rounded = [float(f"{value:.3g}") for value in (*inner, *[0.0] * (low < 0 < high))]
        return list(dict.fromkeys([low, high, *filter(self.allows, rounded)]))

    def allows(self, value: JsonValue) -> bool:
        return type(value) is float and self.bounds[0] <= value <= self.bounds[1]


Scalar = Constant | Choice | IntRange | FloatRange


def _kind(value: Any) -> str:
    keys = value if isinstance(value, dict) else value.model_dump(by_alias=True)
    return next((f"<{key}>" for key in ("choice", "int", "float", "value") if key in keys), "<shape>")


Input = Annotated[
    Annotated[TensorInput, Tag("<shape>")]
    | Annotated[Constant, Tag("<value>")]
    | Annotated[Choice, Tag("<choice>")]
    | Annotated[IntRange, Tag("<int>")]
    | Annotated[FloatRange, Tag("<float>")],
    Discriminator(_kind),
    BeforeValidator(lambda value: value if isinstance(value, dict | Argument) else {"value": value}),
]
