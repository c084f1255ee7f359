"""An encoder and a decoder made for one task, which keep Python's loops out of each job's way."""

from collections.abc import Callable, Mapping
from types import UnionType
from typing import Any

import msgspec
from msgspec import NODEFAULT, UNSET, Raw
from msgspec.structs import asdict

from oxcart.codec.bounds import MAX_DEPTH
from oxcart.codec.native import JSON_SCALARS, LARGEST_NUMBER, check_depth
from oxcart.codec.parameters import Parameters
from oxcart.codec.refusal import Refusal
from oxcart.codec.rules import Rule
from oxcart.codec.wire import encode, has_tags

Decoder = Callable[[bytes], dict[str, Any]]

_NUMBERS = frozenset({int, float})


def compile_encoder(
    parameters: Parameters, rules: Mapping[str, Rule], dump: Callable[[str, Any], Raw]
) -> Callable[..., bytes]:
    """A function with the task's own parameters, so that the interpreter does the binding.

    It has no `*args` or `**kwargs`. For `greet(name: str, title: str = "")` it amounts to:

        def encode_call(name, title=MISSING):
            fields = {"name": name if type(name) in {str} else dump("name", name)}
            if title is not MISSING:
                fields["title"] = title if type(title) in {str} else dump("title", title)
            return encode(fields)

    Only parameter names, which `inspect` has checked to be identifiers, go into the source.
    """
    # Longer than any parameter's name, so that none shadows the function's own names.
    own = max(parameters.named, key=len, default="") + "_"
    helpers = {"missing": object(), "encode": encode, "dump": dump, "type": type}
    fields = {}
    for name in parameters.named:
        kinds = rules[name].passes & JSON_SCALARS
        helpers[f"numbers_{name}"] = kinds & _NUMBERS
        helpers[f"others_{name}"] = kinds - _NUMBERS
        fields[name] = f"{name} if {_fits(name, kinds, own)} else {own}dump({name!r}, {name})"

    required = ", ".join(f"{name!r}: {fields[name]}" for name in parameters.required)
    lines = [f"def encode_call({_header(parameters, own)}):", f"{own}fields = {{{required}}}"]
    for name in parameters.defaults:
        lines.append(f"if {name} is not {own}missing: {own}fields[{name!r}] = {fields[name]}")
    lines.append(f"return {own}encode({own}fields)")

    namespace: dict[str, Any] = {own + name: helper for name, helper in helpers.items()}
    exec("\n    ".join(lines), namespace)
    encoder: Callable[..., bytes] = namespace["encode_call"]
    return encoder


def compile_decoder(
    parameters: Parameters, rules: Mapping[str, Rule], limit: int, otherwise: Decoder
) -> Decoder:
    """A function that has msgspec check the arguments as it decodes them.

    A payload that needs more than that, or is wrong in any way, goes to `otherwise`.
    """
    kinds = {name: kind for name in parameters.named if (kind := rules[name].native_type())}
    # A struct keeps some dunder names for itself.
    if any(name.startswith("__") for name in kinds) or not kinds.keys() >= {*parameters.required}:
        return otherwise
    optional = [name for name in kinds if name not in parameters.required]
    fields = [(name, kinds[name], UNSET if name in optional else NODEFAULT) for name in kinds]
    struct = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
    decode = msgspec.json.Decoder(struct).decode
    may_nest = not all(map(_is_scalar, kinds.values()))

    def decode_arguments(payload: bytes) -> dict[str, Any]:
        if len(payload) <= limit and not (may_nest and has_tags(payload)):
            try:
                arguments = asdict(decode(payload))
                if may_nest and len(payload) > 2 * MAX_DEPTH:
                    check_depth(arguments, MAX_DEPTH + 1)
            except (RecursionError, Refusal, ValueError):
                pass
            else:
                for name in optional:
                    if arguments[name] is UNSET:
                        del arguments[name]
                return arguments
        return otherwise(payload)

    return decode_arguments


def _is_scalar(kind: Any) -> bool:
    return JSON_SCALARS.issuperset(kind.__args__ if isinstance(kind, UnionType) else [kind])


def _header(parameters: Parameters, own: str) -> str:
    names = [n if n in parameters.required else f"{n}={own}missing" for n in parameters.named]
    if len(parameters.positional) < len(names):
        names.insert(len(parameters.positional), "*")
    if parameters.positional_only:
        names.insert(len(parameters.positional_only), "/")
    return ", ".join(names)


def _fits(name: str, kinds: frozenset[type], own: str) -> str:
    test = f"{own}type({name}) in {own}others_{name}"
    if not kinds & _NUMBERS:
        return test
    is_ordinary = f"-{LARGEST_NUMBER} < {name} < {LARGEST_NUMBER}"
    return f"({is_ordinary} if {own}type({name}) in {own}numbers_{name} else {test})"
