"""Finds the manifests that `-f` names, as kubectl does."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from extender.errors import CommandError
from extender.kube.kubectl_yaml import Document, documents_in
from extender.yaml_files import read_file

MAX_MEBIBYTES = 32
SUFFIXES = (".yaml", ".yml", ".json")


def documents_at(paths: Sequence[str], *, recursive: bool) -> Iterator[Document]:
    """Each is a file, a directory or `-`. Raises CommandError."""
    for path in paths:
        if re.match(r"https?://", path):
            raise CommandError(f"{path} is an address; download it, and pipe it to -f -")
        files, folder = [path], Path(path).expanduser()
        if path != "-" and folder.is_dir():
            inside = sorted(folder.rglob("*") if recursive else folder.glob("*"))
            files = [str(each) for each in inside if each.suffix in SUFFIXES and each.is_file()]
            if not files:
                hint = "" if recursive else "; -R looks in its subdirectories"
                raise CommandError(f"{path} has no {', '.join(SUFFIXES)} file{hint}")
        for file in files:
            what = "standard input" if file == "-" else file
            yield from documents_in(read_file(file, what, MAX_MEBIBYTES), what)
