"""The JSON Schema of the chart's `settings`, derived from the extender's own.

It lets Helm refuse a wrong name or value. What it cannot say, such as that one duration exceeds
another, stops the new pod and so stalls the rollout.
"""

from pydantic.alias_generators import to_camel

from extender.cli.settings import Settings

DECIDED_BY_THE_CHART = {
    *("listen", "probeListen", "tlsCertFile", "tlsKeyFile", "tlsClientCaFile"),
    *("allowUnauthenticated", "schedulerNames", "lease", "kubeconfig"),
    *("schedulerHost", "schedulerConfigFile", "schedulerConfigPipe"),
}


def _whole(pattern):
    return rf"^\s*({pattern})\s*$"


def _any_case(*words):
    return "|".join("".join(f"[{c}{c.upper()}]" for c in word) for word in words)


_ADDRESS = r"(\[[^\]\s]+\]|[^:/\s,=]+):[0-9]{1,5}"
_PROVIDERS = _whole(rf"([^=,]+=\s*{_ADDRESS}\s*(,|$)|[,\s])*")
_POOLS = _whole(r"([a-z0-9][-a-z0-9.]*(\s*\+\s*[a-z0-9][-a-z0-9.]*)+\s*(,|$)|[,\s])*")
_SIZE = r"\+?[0-9. ]+([eE][-+]?[0-9]+|[KMGTPE]i|[numkMGTPE])? ?B?"
_TRUTHS = _any_case("true", "false", "yes", "no", "on", "off", "t", "f", "y", "n")

# By the name that --help gives the value. A pattern applies to strings, and a bound to numbers.
_FORMS = {
    "BOOL": {
        "type": ["boolean", "string", "integer"],
        "pattern": _whole(f"{_TRUTHS}|0|1"),
        "minimum": 0,
        "maximum": 1,
    },
    "CLASS+CLASS,...": {
        "type": ["string", "array"],
        "pattern": _POOLS,
        "items": {"type": ["string", "array"], "pattern": _POOLS, "minItems": 2},
    },
    "COUNT": {"type": ["integer", "string"], "pattern": _whole(r"\+?[0-9][0-9_]*(\.0+)?")},
    "DOMAIN": {"type": ["string"], "pattern": _whole("[a-zA-Z0-9.-]+")},
    "DURATION": {
        "type": ["string", "integer"],
        "pattern": _whole(r"0|\+?([0-9. ]+([nuµμm]s|mm|[smhdwy]))+"),
        "minimum": 0,
        "maximum": 0,
    },
    "HOST:PORT": {"type": ["string"], "pattern": _whole(_ADDRESS)},
    "LEVEL": {
        "type": ["string"],
        "pattern": _whole(_any_case("debug", "info", "warning", "error")),
    },
    "NAMES": {"type": ["string", "array"], "items": {"type": "string"}},
    "NUMBER": {"type": ["number", "string"], "pattern": _whole(r"\+?[0-9._]+([eE][-+]?[0-9]+)?")},
    "PERCENT|SIZE": {
        "type": ["string", "integer"],
        "pattern": _whole(rf"[0-9]{{1,2}}(\.[0-9]{{1,6}})? ?%|{_SIZE}"),
        "minimum": 0,
        "not": {"type": "integer", "minimum": 1, "maximum": 2**20 - 1},
    },
    "RULE=HOST:PORT": {
        "type": ["string", "array", "object"],
        "pattern": _PROVIDERS,
        "items": {"type": "string", "pattern": _PROVIDERS},
        "additionalProperties": {"type": "string", "pattern": _whole(_ADDRESS)},
    },
    "SIZE": {"type": ["string", "integer"], "pattern": _whole(_SIZE)},
}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}


def _schema_of(field):
    schema = {**_FORMS[field.title], "type": [*_FORMS[field.title]["type"], "null"]}
    bounds = {
        keyword: getattr(limit, name)
        for limit in field.metadata
        for name, keyword in _BOUNDS.items()
        if hasattr(limit, name)
    }
    if field.title != "DURATION":
        return schema | bounds
    if bounds.get("minimum") or "exclusiveMinimum" in bounds:
        # The only number that needs no unit is 0, which this setting does not take.
        return {"type": ["string", "null"], "pattern": schema["pattern"].replace("(0|", "(")}
    return schema


def properties():
    return {
        to_camel(name): _schema_of(field)
        for name, field in Settings.model_fields.items()
        if field.description and to_camel(name) not in DECIDED_BY_THE_CHART
    }
