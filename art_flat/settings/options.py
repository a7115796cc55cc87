"""Typed, validated settings, shared by Python, recipes and the command line."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from art_flat.errors import InputError, refuse, unknown


def number(value: Any) -> Any:
    """Read text such as ``0.03`` or ``8/255`` as a float; leave anything else as it is."""
    if not isinstance(value, str):
        return value
    top, slash, bottom = value.partition("/")
    try:
        return float(top) / (float(bottom) if slash else 1.0)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{value!r} is not a number such as 0.1 or 8/255.") from None


NormName = Literal["inf", "2"]
Precision = Literal["auto", "float32", "float16", "bfloat16"]


def norm_name(norm: Any) -> NormName:
    """Accept every usual spelling of the two norms: ``np.inf``, ``"Linf"``, ``2``, ``"L2"``."""
    name = str(norm).lower().removeprefix("l").removesuffix(".0")
    if name in ("inf", "∞"):
        return "inf"
    if name == "2":
        return "2"
    raise InputError(unknown("norm", norm, ["inf", "2"]))


def _as_list(value: Any) -> Any:
    """From text with commas, a single value, or NumPy's and torch's arrays."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    value = value.tolist() if hasattr(value, "tolist") else value
    return [value] if isinstance(value, int | float) else value


Listed = BeforeValidator(_as_list)
Classes = Annotated[list[int | str], Field(min_length=1), Listed]
Number = Annotated[float, BeforeValidator(number), Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Norm = Annotated[NormName, BeforeValidator(norm_name)]


class Options(BaseModel):
    """Keyword-only, immutable settings. Every problem, an unknown keyword included, is reported at once."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), defer_build=True)

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            problems = list(self._explain(error))
        else:
            return
        refuse(problems)

    @classmethod
    def _explain(cls, error: ValidationError) -> Iterator[str]:
        first_by_setting = {found["loc"][:1]: found for found in reversed(error.errors())}
        for place, found in reversed(first_by_setting.items()):
            if found["type"] == "extra_forbidden":
                yield unknown(f"{cls.__name__} setting", place[0], cls.model_fields)
            elif found["type"] == "value_error":
                yield "".join(f"`{name}`: " for name in place) + str(found["ctx"]["error"])
            elif found["type"] == "missing":
                yield f"`{place[0]}` is required."
            else:
                yield f"`{place[0]}`: {found['msg']}, not {found['input']!r}."
