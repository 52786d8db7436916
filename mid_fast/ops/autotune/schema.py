"""torch's dispatcher knows no named tuples, so a bundle crosses it as its fields."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args, get_type_hints

import torch
from torch import Tensor

_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    list[int]: "SymInt[]",
    float: "float",
    torch.dtype: "ScalarType",
}


class _Parameter(NamedTuple):
    name: str
    bundle: Any  # its class, or None for a plain value
    optional: bool
    types: dict[str, str]  # each value's name and type in the schema


def _parameter(name: str, hint: Any) -> _Parameter:
    if hint in _TYPES:
        return _Parameter(name, None, False, {name: _TYPES[hint]})
    bundle, *none = get_args(hint) or [hint]
    types = {f"{name}_{field}": _TYPES[kind | None if none else kind] for field, kind in get_type_hints(bundle).items()}
    return _Parameter(name, bundle, bool(none), types)


class Schema:
    """The flat form of an annotated function's arguments and result."""

    def __init__(self, function: Callable[..., Any]) -> None:
        hints = get_type_hints(function)
        returned = hints.pop("return")
        self._parameters = [_parameter(name, hint) for name, hint in hints.items()]
        self._result = None if hasattr(returned, "__origin__") else _parameter("out", returned)
        results = self._result.types.values() if self._result else [_TYPES[kind] for kind in get_args(returned)]
        arguments = (f"{kind} {name}" for parameter in self._parameters for name, kind in parameter.types.items())
        self.text = f"({', '.join(arguments)}) -> ({', '.join(results)})"

    def flatten(self, args: Sequence[Any]) -> list[Any]:
        """The arguments as the dispatcher takes them."""
        flat: list[Any] = []
        for parameter, arg in zip(self._parameters, args, strict=True):
            flat += [arg] if parameter.bundle is None else [None] * len(parameter.types) if arg is None else list(arg)
        return flat

    def bundle_arguments(self, flat: Sequence[Any]) -> tuple[Any, ...]:
        """The inverse of `flatten`."""
        args, rest = [], list(flat)
        for parameter in self._parameters:
            values, rest = rest[: len(parameter.types)], rest[len(parameter.types) :]
            plain = parameter.bundle is None or (parameter.optional and values[0] is None)
            args.append(values[0] if plain else parameter.bundle(*values))
        return tuple(args)

    def bundle_result(self, result: Any) -> Any:
        """The dispatcher's result as the reference returns it."""
        return result if self._result is None or self._result.bundle is None else self._result.bundle(*result)
