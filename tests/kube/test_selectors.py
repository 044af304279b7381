import pytest

from extender.kube.fields import Fields
from extender.kube.selectors import parse_selector, read_selector

PODS = {
    "db": {"app": "db", "example.com/rank": "3"},
    "cache": {"app": "cache", "example.com/rank": "10"},
    "blank": {"app": ""},
    "bare": {},
}


def selected(selector):
    return " ".join(name for name, labels in PODS.items() if selector.matches(labels))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("app=db", "db"),
        (" app == db , ", "db"),
        ("app=", "blank"),
        ("app!=db", "cache blank bare"),
        ("app", "db cache blank"),
        ("! app", "bare"),
        ("app in (cache, db,)", "db cache"),
        ("app notin(cache,db)", "blank bare"),
        ("example.com/rank>3", "cache"),
        ("app in (db,cache),\nexample.com/rank < 10", "db"),
    ],
)
def test_kubectl_s_forms(text, expected):
    assert selected(parse_selector(text)) == expected


@pytest.mark.parametrize(
    "text",
    ["app: db", "app in db", "app in (db", "app in ()", "app in (a b)", "!app=db", "=db", "a>b"],
)
def test_what_is_not_a_selector_is_refused(text):
    with pytest.raises(ValueError, match=r"is not|needs"):
        parse_selector(text)


@pytest.mark.parametrize(
    ("operator", "values", "expected"),
    [
        ("In", ["db", "cache"], "db cache"),
        ("NotIn", ["db"], "cache blank bare"),
        ("Exists", None, "db cache blank"),
        ("DoesNotExist", None, "bare"),
    ],
)
def test_label_selector_objects(operator, values, expected):
    expression = {"key": "app", "operator": operator, "values": values}
    assert selected(read_selector(Fields({"matchExpressions": [expression]}))) == expected
