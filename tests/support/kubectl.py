import contextlib
import subprocess
from pathlib import Path

import orjson

MANIFESTS = Path(__file__).parents[2] / "manifests"
NAME = "kube-placement-extender"


def kubectl(plane, *arguments, stdin=None, strict=True):
    """Returns its output. A warning, such as pod security gives, counts as a failure if strict."""
    command = [plane.programs / "kubectl", f"--kubeconfig={plane.kubeconfig}", *arguments]
    flags = [f"--cache-dir={plane.folder}/kubectl", f"--warnings-as-errors={strict}"]
    result = subprocess.run([*command, *flags], input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def install(plane):
    """Applies the manifests, and has the extender and kube-scheduler run as their account."""
    kubectl(plane, "apply", "-k", MANIFESTS)
    token = kubectl(plane, "create", "token", NAME, "-n", NAME, "--duration=24h").strip()
    plane.their_kubeconfig = plane.write_kubeconfig(plane.folder / "account", token=token)


@contextlib.contextmanager
def denied(plane, verb, resources, binding):
    """Takes them from our role's rules that have the verb, and unbinds a built-in role too."""
    role = orjson.loads(kubectl(plane, "get", "clusterrole", NAME, "-o", "json"))
    for rule in role["rules"]:
        if verb in rule["verbs"]:
            rule["resources"] = [each for each in rule["resources"] if each not in resources]
    role["rules"] = [rule for rule in role["rules"] if rule["resources"]]
    kubectl(plane, "replace", "-f", "-", stdin=orjson.dumps(role).decode())
    kubectl(plane, "delete", "clusterrolebinding", f"{NAME}-{binding}")
    try:
        yield
    finally:
        kubectl(plane, "apply", "-k", MANIFESTS)
