"""The files that the Proxmox settings name."""

import ssl
from pathlib import Path

import structlog
from pydantic import BaseModel, TypeAdapter, ValidationError

from extender.engine.spelling import suggestion
from extender.errors import CommandError
from extender.machines.proxmox.policy import PLUGINS
from extender.yaml_files import mapping_in, read_file

log = structlog.get_logger()


def secret(given: str, file: Path | None, what: str) -> str:
    """Empty if there is neither. No message repeats it."""
    if file and not given:
        what = f"{what} file {file}"
        given = read_file(str(file), what).decode("utf-8-sig", "replace").strip()
        if not given:
            raise CommandError(f"{what} is empty")
    if not given.isprintable() or "\N{REPLACEMENT CHARACTER}" in given:
        raise CommandError(f"{what} must be one line of UTF-8 text")
    return given


def trusting(ca_file: Path | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file and ca_file.expanduser())
    except OSError as error:
        raise CommandError(f"cannot use CA file {ca_file}: {error.strerror}") from error
    # Python 3.13 turns this on, and it rejects a CA that has no keyUsage, as private ones may not.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


class _Switch(BaseModel):
    enable: bool | None = None


_SECTIONS = TypeAdapter(dict[str, dict[str, _Switch | None] | None])


def disabled_plugins(file: Path | None) -> frozenset[str]:
    """From the k8s-proxmox scheduler's configuration. A plugin is on unless `enable` is false."""
    if not file:
        return frozenset()
    what = f"plugin configuration {file}"
    given = mapping_in(read_file(str(file), what), what)
    for key in given.keys() - PLUGINS.keys():
        log.warning(f"{what}: ignoring section {key}{suggestion(str(key), PLUGINS)}")
    try:
        sections = _SECTIONS.validate_python({name: given.get(name) for name in PLUGINS})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        cause = (
            "must be a mapping"
            if first["type"].endswith(("model_type", "dict_type"))
            else first["msg"]
        )
        raise CommandError(f"{what}: {'.'.join(map(str, first['loc']))}: {cause}") from error
    disabled = set()
    for section, known in PLUGINS.items():
        for name, switch in (sections[section] or {}).items():
            if name not in known:
                log.warning(f"{what}: ignoring {section}.{name}{suggestion(name, known)}")
            elif switch and switch.enable is False:
                disabled.add(name)
    return frozenset(disabled)
