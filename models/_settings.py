"""The base class of model and run configs, and the constraints that their fields declare.

A config is a frozen standard dataclass. A field declares a constraint in its annotation, with a description that
completes the error "KEY must be ..., not VALUE":

    dropout: Annotated[float, Field(ge=0, lt=1, description="at least 0 and below 1")] = 0.1
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, get_args, get_origin, get_type_hints

from pydantic import Field, PlainValidator, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from twinops.errors import UsageError, require_known

MAX_SIZE, MAX_LAYERS = 2**24, 1024


@dataclass(frozen=True)
class Satisfies:
    """A constraint that `Field` cannot express. `test` takes the place of the check of the type."""

    description: str
    test: Callable[[Any], bool]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return handler.generate_schema(Annotated[Any, PlainValidator(self._validate)])

    def _validate(self, value: Any) -> Any:
        require(self.test(value), self.description)
        return value


def whole(least: int, most: int = MAX_SIZE) -> Any:
    """Return the constraint of an `int` within these bounds."""
    return Field(strict=True, ge=least, le=most, description=f"a whole number from {least} to {most}")


def one_of(*words: str) -> Satisfies:
    """Return the constraint of being one of `words`."""
    return Satisfies(" or ".join(filter(None, [", ".join(words[:-1]), words[-1]])), words.__contains__)


def unsupported(feature: str) -> Satisfies:
    """Return the constraint of a key that must stay None, since `feature` is not implemented."""
    return Satisfies(f"none ({feature} are not supported)", lambda value: value is None)


Dim = Annotated[int, whole(1)]
Depth = Annotated[int, whole(1, MAX_LAYERS)]
Real = Annotated[float, Satisfies("a number", lambda x: type(x) in (int, float))]  # which config.json can hold
Scale = Annotated[Real, Field(gt=0, le=MAX_SIZE, description=f"a number above 0 and at most {MAX_SIZE}")]
Flag = Annotated[bool, Field(strict=True, description="true or false")]


class Settings:
    """A dataclass whose declared constraints pydantic checks on construction."""

    _prefix: ClassVar[str] = ""

    def __init_subclass__(cls, section: str = "", **options: Any) -> None:
        """Take the name of the config's table, which precedes a field's name in errors."""
        super().__init_subclass__(**options)
        cls._prefix = f"{section}." if section else cls._prefix

    def __post_init__(self) -> None:
        for (name, description), adapter in _validators(type(self)).items():  # type: ignore[arg-type]
            try:
                checked = adapter.validate_python(value := getattr(self, name))
            except (ValidationError, TypeError):  # the latter from a test, such as one that compares text to a number
                raise UsageError(f"{self._prefix}{name} must be {description}, not {value!r}") from None
            if type(checked) in (int, float, bool):  # a stored run could not be read back with steps = 1e5
                object.__setattr__(self, name, checked)


def annotations_of(config_type: type, name: str) -> list[Any]:
    """Return a field's `Annotated` metadata. A subclass that declares the field again inherits its bases'."""
    return [item for hint in _hints(config_type)[name] for item in _metadata(hint)]


@cache
def _hints(config_type: type) -> dict[str, list[Any]]:
    """Return the distinct type hints of each field, from `config_type` up through its bases."""
    found: dict[str, list[Any]] = {}
    for base in filter(is_dataclass, config_type.__mro__):
        try:
            resolved = get_type_hints(base, include_extras=True)
        except Exception:  # a user's string annotation may name a type that is not imported at run time
            resolved = {}
        for field in fields(base):
            if (hint := resolved.get(field.name, field.type)) not in found.setdefault(field.name, []):
                found[field.name].append(hint)
    return found


@cache
def _validators(config_type: type) -> dict[tuple[str, str], TypeAdapter[Any]]:
    """Return validators by field name and description. A field without a description may hold anything."""
    found: dict[tuple[str, str], TypeAdapter[Any]] = {}
    for name, hints in _hints(config_type).items():
        for hint in hints:
            descriptions = (item.description for item in _metadata(hint) if isinstance(item, FieldInfo | Satisfies))
            if description := next(filter(None, descriptions), None):
                found.setdefault((name, description), TypeAdapter(hint))
    return found


def _metadata(hint: Any) -> Iterator[Any]:
    """Yield all `Annotated` metadata within `hint`, from the outermost to the innermost."""
    if get_origin(hint) is Annotated:
        yield from reversed(hint.__metadata__)
    for inner in get_args(hint):
        yield from _metadata(inner)


def as_tuples(value: Any) -> Any:
    """Return `value` with its lists, at any depth, as tuples, which can be hashed."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def require(holds: bool, message: str) -> None:
    if not holds:
        raise UsageError(message)


def require_fields(kind: str, keys: Iterable[object], config_type: Any) -> None:
    """Refuse a key that names no field of the config."""
    for key in keys:
        require_known(kind, str(key), [field.name for field in fields(config_type)])


def require_integer(name: str, value: Any, least: int = 1, most: int = MAX_SIZE) -> None:
    """Check a function's argument as `whole` checks a field."""
    valid = type(value) is int and least <= value <= most
    require(valid, f"{name} must be a whole number from {least} to {most}, not {value!r}")
