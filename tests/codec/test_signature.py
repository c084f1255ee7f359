import functools
import json
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import pytest

from oxcart.codec import Signature, load
from oxcart.errors import InvalidArguments
from tests.codec import samples as s
from tests.codec.samples import Nested, described, taking

DAY = date(2030, 1, 31)


def resize(path: str, width: int = 200, *, scale: float = None) -> int: ...  # noqa: RUF013


def everything(first: int, second=2, /, third=3, *days: date, flag=False, **colors: s.Color):
    return first, second, third, days, flag, colors


def test_arguments_are_stored_by_name():
    signature = Signature(resize, task="resize")
    assert signature.names == ("path", "width", "scale")
    assert signature.defaults == {"width": 200, "scale": None}
    assert signature.return_annotation is int
    assert signature.accepts("width") and not signature.accepts("height")
    assert signature.by_name(resize) is resize
    assert signature.dump_args(("a",), {"scale": None}) == b'{"path":"a","scale":null}'
    assert signature.load_args(b'{"path":"a","width":1}') == {"path": "a", "width": 1}


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "Task 'resize' is missing the argument 'path'"),
        (("a",), {"widht": 1}, r"no parameter 'widht' \(did you mean 'width'\?\)"),
        (("a", 1, 2.0), {}, "at most 2 positional arguments, but got 3"),
        (("a",), {"path": "b"}, "'path' of task 'resize' was given twice"),
        (("a", "1"), {}, "'width' of task 'resize' should be int, not str"),
        (("a", 1.0), {}, "should be int, not float"),
        ((None,), {}, "should be str, not None"),
    ],
)
def test_a_wrong_call_is_explained(args, kwargs, message):
    with pytest.raises(InvalidArguments, match=message):
        Signature(resize, task="resize").dump_args(args, kwargs)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (b'{"width":1}', "missing the argument 'path'"),
        (b'{"path":"a","height":1}', "no parameter 'height'"),
        (b'{"path":1}', "'path' of task 'resize' should be str, not int"),
        *((payload, "JSON object") for payload in (b"[]", b"[0]", b'"a"', b"null")),
    ],
)
def test_changed_parameters_are_explained(payload, message):
    signature = Signature(resize, task="resize")
    signature.load_args(b'{"path":"a"}')
    with pytest.raises(InvalidArguments, match=message):
        signature.load_args(payload)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((1,), {}),
        ((1,), {"third": 4, "flag": True}),
        ((1, 2, 3, DAY, DAY), {"colors": s.Color.RED, "$tuple": s.Color.BLUE}),
    ],
)
def test_every_kind_of_parameter_reaches_the_handler(args, kwargs):
    signature = Signature(everything, task="everything")
    loaded = signature.load_args(signature.dump_args(args, kwargs))
    assert loaded == signature.bind(args, kwargs)
    called = signature.by_name(everything)(**loaded)
    assert described(called) == described(everything(*args, **kwargs))


@pytest.mark.parametrize("name", ["second", "days"])
def test_a_keyword_cannot_take_the_name_of_a_positional_parameter(name):
    with pytest.raises(InvalidArguments, match=rf"{name}.* into \*\*colors: .* stored by name"):
        Signature(everything, task="everything").dump_args((1,), {name: s.Color.RED})
    with pytest.raises(InvalidArguments, match=f"{name}.* must be passed by position"):
        Signature(lambda second=2, /, *days: None, task="demo").dump_args((), {name: 1})


def test_a_default_is_passed_only_to_fill_a_gap():
    call = Signature(everything, task="everything").by_name(lambda *args, **named: (args, named))
    assert call(first=1) == ((1,), {})
    assert call(first=1, third=4) == ((1,), {"third": 4})
    assert call(first=1, days=(DAY,)) == ((1, 2, 3, DAY), {})


def test_awkward_parameter_names():
    signature = Signature(lambda self, type, float=1, **rest: None, task="demo")
    assert load(signature.dump_args((1,), {"type": 2.5})) == {"self": 1, "type": 2.5}
    signature = Signature(lambda __dict__, _, __, __dict___type=0: None, task="demo")
    assert list(signature.load_args(signature.dump_args((1, 2, 3, 4), {})).values()) == [1, 2, 3, 4]
    signature = Signature(lambda **rest: None, task="demo")
    assert signature.load_args(signature.dump_args((), {"$date": "x"})) == {"$date": "x"}


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (datetime, "2030-01-31T10:00Z", datetime(2030, 1, 31, 10, tzinfo=UTC)),
        (list[timedelta], [1.5, "P1D"], [timedelta(seconds=1.5), timedelta(days=1)]),
        (tuple[Decimal, Path, bytes], [1.1, "a", "YQ=="], (Decimal("1.1"), Path("a"), b"a")),
        (dict[int, set[date]], {"1": ["2030-01-31"]}, {1: {DAY}}),
        (float, "Infinity", float("inf")),
        (s.Point | None, {"x": 1}, s.Point(1)),
        (s.Span, {"start": "2030-01-31"}, s.Span(DAY)),
        (s.Corner, [0, 0], s.Corner.ORIGIN),
        (s.Click | s.Scroll, {"type": "Scroll", "atPoint": {"x": 1}}, s.Scroll(s.Point(1))),
        (s.Login, {"userName": "a", "password": "b"}, s.Login(userName="a", password="b")),
        (Any, {"$ref": "#"}, {"$ref": "#"}),
    ],
)
def test_plain_json_is_rebuilt(annotation, given, expected):
    loaded = taking(annotation).load_args(json.dumps({"value": given}).encode())
    assert described(loaded["value"]) == described(expected)


def test_annotations_are_resolved_late_and_one_by_one():
    def handler(unknown: "Missing", late: "list[Late]", days: Nested) -> list["Late"]: ...  # noqa: F821

    @functools.wraps(functools.partial(handler, unknown=1))
    def wrapper(*args, **kwargs): ...

    signature = Signature(wrapper, task="demo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "Late", s.Color)
        loaded = signature.load_args(b'{"unknown":1,"late":["red"],"days":[[["2030-01-31"]]]}')
    assert described(loaded) == described({"unknown": 1, "late": [s.Color.RED], "days": [[[DAY]]]})
    assert signature.return_annotation == list[s.Color]


def test_a_method_can_skip_its_first_parameter():
    class Report:
        def run(self, day: date): ...

    signature = Signature(Report.run, task="report", skip_first=True)
    assert signature.load_args(signature.dump_args((DAY,), {})) == {"day": DAY}


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the type statement is new in 3.12")
def test_type_statements():
    namespace = {"Color": s.Color}
    exec("type Deep[T] = list[Deep[T]] | T\ndef handler(value: Deep[Color]): ...", namespace)
    loaded = Signature(namespace["handler"], task="demo").load_args(b'{"value":[["red"]]}')
    assert loaded["value"][0][0] is s.Color.RED
