import subprocess
import sys

import pytest

SCRIPT = """
import sys
from extender.cli.main import main
try:
    main(sys.argv[1:])
except SystemExit as stop:
    print(stop.code, *sys.modules, sep="\\n")
"""


@pytest.mark.parametrize(
    ("command", "own", "others"),
    [
        ("serve --kubeconfig=none", "extender.pods", ("machines", "ironcore", "proxmox", "sqlite")),
        ("ironcore serve --kubeconfig=none", "extender.machines.ironcore", ("r.pods", "proxmox")),
        ("proxmox serve", "extender.machines.proxmox", ("r.pods", "ironcore", "kubernetes")),
    ],
)
def test_each_scheduler_loads_none_of_the_others(command, own, others):
    ran = subprocess.run([sys.executable, "-c", SCRIPT, *command.split()], capture_output=True)
    failure, *modules = ran.stdout.decode().splitlines()
    assert "no such file" in failure or "no cluster" in failure
    assert own in modules
    assert [name for name in modules if any(other in name for other in others)] == []
