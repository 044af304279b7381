"""The check of a scheduler's configuration: the installed one, or a file."""

import shlex
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from extender.advice.doctor import versions, wiring
from extender.advice.inspection import Inspection
from extender.advice.installations import Serving
from extender.errors import CommandError
from extender.kube.fields import Fields
from extender.pods.framework.findings import Finding, unchecked
from extender.yaml_files import mapping_in, read_file

_WITH_A_FILE = "extender doctor --scheduler-config FILE"


async def check(inspection: Inspection, file: str | None) -> AsyncIterator[Finding]:
    context, cluster = inspection.service.context, await versions.of_cluster(inspection.client)

    def judge(
        config: Fields, what: str, fix: str, version: versions.Version, beside: Serving
    ) -> Iterator[Finding]:
        try:
            names = beside.names or context.options.scheduler_names
            for each in dict.fromkeys(wiring.misconfigurations(config, version, names, beside)):
                yield Finding(f"in {what}, {each}", fix, each.level)
            if wiring.DEFAULT in wiring.profiles_of(config) and wiring.our_entry(config, beside):
                # So that the later checks do not take the default scheduler's pods for strays.
                names = context.options.scheduler_names | {wiring.DEFAULT}
                context.options = replace(context.options, scheduler_names=names)
        except ValueError as error:
            yield Finding(f"{what}: {error}", fix)

    if file:
        config = Fields(mapping_in(read_file(file, file), file))
        edit = f"${{EDITOR:-vi}} {shlex.quote(file)}"
        for finding in judge(config, file, edit, cluster, Serving()):
            yield finding
        return
    if not inspection.installations:
        yield unchecked("no installation was found", _WITH_A_FILE)
    for installation in inspection.in_use:
        installed, fix = installation.scheduler_config, installation.reinstall()
        if not installation.image:
            yield unchecked(f"{installation.key} has no kube-scheduler of its own", _WITH_A_FILE)
        elif installed.unseen:
            yield unchecked(f"{installed.name} cannot be read: {installed.unseen}", _WITH_A_FILE)
        else:
            what = installed.name or installation.key
            try:
                config = Fields(mapping_in(installed.content, what))
            except CommandError as error:
                yield Finding(str(error), fix)
                continue
            version = versions.of_image(installation.image) or cluster
            for finding in judge(config, what, fix, version, installation.serving):
                yield finding
