"""The kinds of value that settings take, read as people write them."""

import contextlib
import ipaddress
import re
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import durationpy
from pydantic import BeforeValidator, Field

from extender.kube.quantity import parse_quantity


class Address(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _text(value: Any) -> str:
    # YAML aliases can make a small list that takes for ever to print.
    return str(value) if isinstance(value, str | int | float) else ""


def _address(value: Any) -> Address:
    match = re.fullmatch(r"(?:\[([^\]\s]+)\]|([^:/\s]*)):(\d{1,5})", _text(value), re.ASCII)
    if not match or not 0 < int(match[3]) < 2**16:
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:8888")
    return Address(match[1] or match[2] or "0.0.0.0", int(match[3]))


def _remote_address(value: Any) -> Address:
    if _text(value).strip().startswith(":"):
        raise ValueError("must be HOST:PORT, with the host")
    return _address(_text(value).strip())


def _providers(value: Any) -> Any:
    """A mapping as it is; else RULE=HOST:PORT, listed or separated by commas."""
    if isinstance(value, dict):
        return value
    providers: dict[str, str] = {}
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, str):
            raise ValueError("must be RULE=HOST:PORT")
        for pair in _names(item):
            rule, equals, address = (part.strip() for part in pair.partition("="))
            if not rule or not equals:
                raise ValueError("must be RULE=HOST:PORT")
            if providers.setdefault(rule, address) != address:
                raise ValueError(f"rule {rule} is given two providers")
    return providers


def _duration(value: Any) -> float:
    try:
        return float(durationpy.from_str(_text(value).replace(" ", "")).total_seconds())
    except ValueError:
        raise ValueError("must be a duration with its unit, such as 500ms, 30s or 1m30s") from None


def _size(value: Any) -> int:
    try:
        return parse_quantity(_text(value).replace(" ", "").removesuffix("B"))
    except ValueError:
        raise ValueError("must be a size such as 256Mi") from None


def _headroom(value: Any) -> tuple[Decimal, int]:
    """A percentage, or else a size."""
    text = _text(value).replace(" ", "")
    if match := re.fullmatch(r"(\d{1,2}(\.\d{1,6})?)%", text, re.ASCII):
        return Decimal(match[1]), 0
    # A bare 10 or 0.1 is far likelier to mean a share than a few bytes.
    with contextlib.suppress(ValueError):
        if (size := _size(text)) == 0 or 2**20 <= size <= 2**52:
            return Decimal(0), size
    raise ValueError("must be 0, a share below 100% such as 10%, or a size from 1Mi such as 20Gi")


def _names(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value


def _groups(value: Any) -> list[list[str]]:
    """`a+b,c+d`, or a list whose entries are `a+b` or lists."""
    groups, seen = [], set()
    for entry in _names(value) if isinstance(value, list | str) else [value]:
        names = [
            _text(each).strip()
            for each in (entry if isinstance(entry, list) else _text(entry).split("+"))
        ]
        if len(names) < 2 or not all(re.fullmatch(r"[a-z0-9][-a-z0-9.]*", each) for each in names):
            raise ValueError("must be groups of two or more StorageClasses, such as ext4+xfs,a+b")
        for name in names:
            if name in seen:
                raise ValueError(f"StorageClass {name} is named twice")
            seen.add(name)
        groups.append(names)
    return groups


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Listen = Annotated[Address, BeforeValidator(_address)]
Size = Annotated[int, BeforeValidator(_size)]
Number = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Duration = Annotated[float, BeforeValidator(_duration), Field(ge=0)]
Names = Annotated[list[str], BeforeValidator(_names)]
Groups = Annotated[list[list[str]], BeforeValidator(_groups)]
ShareOrSize = Annotated[tuple[Decimal, int], BeforeValidator(_headroom)]
Remote = Annotated[Address, BeforeValidator(_remote_address)]
Providers = Annotated[dict[str, Remote], BeforeValidator(_providers)]
Count = Annotated[int, BeforeValidator(_number)]
Level = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower_case)]


def setting(default: Any, metavar: str, description: str, **limits: Any) -> Any:
    return Field(default, title=metavar, description=description, **limits)
