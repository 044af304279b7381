"""The shipped alert rules."""

import yaml

from tests.support.kubectl import MANIFESTS

FILE = MANIFESTS / "monitoring/alerts.yaml"
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load(FILE.read_text())["groups"]
    for rule in group["rules"]
}
