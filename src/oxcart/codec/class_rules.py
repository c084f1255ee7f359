"""Rules that rebuild users' classes: enums, dataclasses, structs, models and their kin."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec

from oxcart.codec import classes
from oxcart.codec.refusal import Mismatch, quoted, suggestion, unexpected
from oxcart.codec.rules import ANY, Rebuild, Rule
from oxcart.codec.wire import Labelled, unlabel

FieldRules = Callable[[], dict[str, Rule]]


class ClassRule(Rule):
    passes = frozenset()

    def __init__(self, kind: Any, field_rules: FieldRules = dict) -> None:
        self.name = kind.__name__
        self.kind = kind
        self._field_rules = field_rules

    @cached_property
    def fields(self) -> dict[str, Rule]:
        """Made on first use, since a field may be of this very class."""
        return self._field_rules()

    def build(self, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the user's code, whose own error message might quote the value."""
        try:
            return make(*args, **kwargs)
        except RecursionError:
            raise
        except Exception as error:
            raise Mismatch(f"is not a valid {self.name} ({_summary(error)})") from None

    def check_names(self, data: Any, required: Any, *, closed: bool = True) -> None:
        if type(data) is not dict:
            raise unexpected(data, self.name)
        for name in data if closed else ():
            if name not in self.fields:
                hint = suggestion(name, self.fields)
                raise Mismatch(f"has a field {quoted(name)} that {self.name} lacks{hint}")
        for name in required:
            if name not in data:
                raise Mismatch(f"lacks the field {name!r} of {self.name}")

    def rebuild_fields(self, data: dict[str, Any], rebuild: Rebuild) -> dict[str, Any]:
        rebuilt = {}
        for name, item in data.items():
            rule = self.fields.get(name, ANY)
            fits = type(item) in rule.passes
            rebuilt[name] = item if fits else rule.apply_at(f".{name}", item, rebuild)
        return rebuilt


def _summary(error: Exception) -> str:
    if type(error).__module__.startswith("pydantic_core") and hasattr(error, "errors"):
        first = error.errors()[0]
        return ": ".join([*map(quoted, first["loc"][:1]), first["type"]])
    return f"it raised {type(error).__name__}"


class SingleValueRule(ClassRule):
    """A class that is made from one value: an enum, an address or a URL."""

    def apply(self, value: Any, rebuild: Rebuild) -> Any:
        data = unlabel(self.unwrap(value, rebuild))
        # Plain JSON has lost the tuple that an enum's value may be.
        return self.build(self.kind, tuple(data) if self._wants_tuple(data) else data)

    def _wants_tuple(self, data: Any) -> bool:
        members = getattr(self.kind, "__members__", {}).values()
        return type(data) is list and any(type(member.value) is tuple for member in members)


class PydanticTypeRule(ClassRule):
    """A type that only pydantic can build, such as `SecretStr` or `AwareDatetime`."""

    @cached_property
    def _adapter(self) -> Any:
        from pydantic import TypeAdapter

        return TypeAdapter(self.kind)

    def apply(self, value: Any, rebuild: Rebuild) -> Any:
        data = unlabel(value)
        rebuilt = self.build(lambda: self._adapter.validate_python(data))
        unchanged = type(rebuilt) is type(value) and rebuilt == value
        if rebuild.is_exact and not unchanged and type(value) is not Labelled:
            raise unexpected(value, self.name)
        return rebuilt


class TypedDictRule(ClassRule):
    def __init__(self, kind: Any, field_rules: FieldRules, required: Callable[[], Any]) -> None:
        super().__init__(kind, field_rules)
        self._find_required = required

    @cached_property
    def _required(self) -> Any:
        return self._find_required()

    def apply(self, value: Any, rebuild: Rebuild) -> Any:
        value = rebuild.without_label(value)
        self.check_names(value, self._required, closed=False)
        return self.rebuild_fields(value, rebuild)


class NamedTupleRule(ClassRule):
    def apply(self, value: Any, rebuild: Rebuild) -> Any:
        data, names = self.unwrap(value, rebuild), self.kind._fields
        if type(data) in (tuple, list):
            if len(data) > len(names):
                raise Mismatch(f"has more items than {self.name} has fields")
            data = dict(zip(names, data, strict=False))
        self.check_names(data, (name for name in names if name not in self.kind._field_defaults))
        return self.build(self.kind, **self.rebuild_fields(data, rebuild))


class DataclassRule(ClassRule):
    @cached_property
    def _required(self) -> list[str]:
        from dataclasses import MISSING, fields

        bare = (f for f in fields(self.kind) if f.default is f.default_factory is MISSING)
        return [field.name for field in bare if field.init]

    def apply(self, value: Any, rebuild: Rebuild) -> Any:
        data, declared = self.unwrap(value, rebuild), self.kind.__dataclass_fields__
        self.check_names(data, self._required)
        fields = self.rebuild_fields(data, rebuild)
        instance = self.build(self.kind, **{n: v for n, v in fields.items() if declared[n].init})
        for name, item in fields.items():
            # Labelled fields have been through `__post_init__` once already.
            if type(value) is Labelled or not declared[name].init:
                self.build(object.__setattr__, instance, name, item)
        return instance


class StructRule(ClassRule):
    @cached_property
    def _attributes(self) -> dict[str, str]:
        kind = self.kind
        return dict(zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True))

    def apply(self, value: Any, rebuild: Rebuild) -> Any:
        data, config = self.unwrap(value, rebuild), self.kind.__struct_config__
        if type(data) is dict:
            data = {self._attributes.get(key, key): item for key, item in data.items()}
            if config.tag is not None and data.pop(config.tag_field, config.tag) != config.tag:
                raise Mismatch(f"should have the tag of {self.name}")
        self.check_names(data, self._required)
        return self.build(self.kind, **self.rebuild_fields(data, rebuild))

    @cached_property
    def _required(self) -> list[str]:
        # Defaults belong to the last fields.
        names, defaults = self.kind.__struct_fields__[::-1], self.kind.__struct_defaults__[::-1]
        given = zip(names, defaults, strict=False)
        optional = {name for name, default in given if default is not msgspec.NODEFAULT}
        return [name for name in reversed(names) if name not in optional]


class ModelRule(ClassRule):
    """Plain data is validated. Labelled data has been, and validators need not be repeatable."""

    def apply(self, value: Any, rebuild: Rebuild) -> Any:
        data = self.unwrap(value, rebuild)
        if type(value) is Labelled and value.name == self.name:
            try:
                return self._restore(data, value.unset, rebuild)
            except Mismatch:
                if rebuild.is_exact:
                    raise
        data = ANY.apply(data, rebuild)
        return self.build(self.kind.model_validate, data, strict=False, by_name=True)

    def _restore(self, data: Any, unset: tuple[str, ...], rebuild: Rebuild) -> Any:
        if classes.is_root_model(self.kind):
            data = {"root": data}
        declared = self.kind.model_fields
        required = (name for name, field in declared.items() if field.is_required())
        self.check_names(data, required, closed=self.kind.model_config.get("extra") != "allow")
        fields = self.rebuild_fields(data, rebuild)
        return self.build(self.kind.model_construct, _fields_set={*fields} - {*unset}, **fields)
