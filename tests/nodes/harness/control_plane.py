"""etcd, the API server, the controllers and the default scheduler, set up for real kubelets."""

import secrets

import aiohttp
import orjson

from extender.sandbox.api import Api, Rejected
from extender.sandbox.process import Process
from tests.nodes.harness.commands import run
from tests.nodes.harness.layout import (
    CONTROL_PLANE_ADDRESS,
    KUBERNETES_SERVICE_ADDRESS,
    LOGS,
    SERVICE_RANGE,
    STATE,
)

URL = f"https://{CONTROL_PLANE_ADDRESS}:443"
CA = STATE / "ca.crt"
KUBECONFIG = STATE / "admin.kubeconfig"
BRIDGE = "lan"
ADMIN_TOKEN = secrets.token_hex(16)


def admin_api():
    return Api(URL, ADMIN_TOKEN, CA)


def start(name, *command):
    process = Process(name, command, LOGS)
    process.start()
    return process


async def issue_certificate(path, subject, *, ca=None, addresses=()):
    """Writes PATH.crt and PATH.key. `ca` is another such path; without it, this is a CA."""
    words = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", subject]
    if ca:
        words += ["-CA", f"{ca}.crt", "-CAkey", f"{ca}.key", "-addext", "basicConstraints=CA:FALSE"]
    else:
        words += ["-addext", "keyUsage=keyCertSign"]
    if addresses:
        words += ["-addext", "subjectAltName=" + ",".join(f"IP:{each}" for each in addresses)]
    await run("openssl", "req", "-x509", *words, "-keyout", f"{path}.key", "-out", f"{path}.crt")


async def write_kubeconfig(file, subject):
    """The user's certificate goes beside it."""
    await issue_certificate(file, subject, ca=STATE / "ca")
    user = {"client-certificate": f"{file}.crt", "client-key": f"{file}.key"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "it", "cluster": {"server": URL, "certificate-authority": str(CA)}}],
        "users": [{"name": "it", "user": user}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    }
    file.write_bytes(orjson.dumps(config))


async def create_network():
    """One bridge, with no uplink."""
    # The API server itself listens on the `kubernetes` Service's address, so pods reach it
    # without kube-proxy.
    script = f"""
        link set lo up
        address add {KUBERNETES_SERVICE_ADDRESS}/32 dev lo
        link add {BRIDGE} up type bridge
        address add {CONTROL_PLANE_ADDRESS}/24 dev {BRIDGE}
    """
    await run("ip", "-batch", "-", stdin=script)
    await run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")


async def start_control_plane():
    addresses = [CONTROL_PLANE_ADDRESS, KUBERNETES_SERVICE_ADDRESS]
    await issue_certificate(STATE / "ca", "/CN=cluster")
    await issue_certificate(STATE / "front-proxy", "/CN=front-proxy")
    await issue_certificate(STATE / "server", "/CN=server", ca=STATE / "ca", addresses=addresses)
    await write_kubeconfig(KUBECONFIG, "/CN=admin/O=system:masters")
    (STATE / "tokens.csv").write_text(f"{ADMIN_TOKEN},admin,admin,system:masters\n")
    signing_key = STATE / "service-accounts.key"
    await run("openssl", "genrsa", "-out", signing_key, "2048")

    start("etcd", "etcd", f"--data-dir={STATE}/etcd", "--unsafe-no-fsync")
    api_server = start(
        "kube-apiserver",
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--secure-port=443",
        f"--advertise-address={CONTROL_PLANE_ADDRESS}",
        f"--service-cluster-ip-range={SERVICE_RANGE}",
        f"--tls-cert-file={STATE}/server.crt",
        f"--tls-private-key-file={STATE}/server.key",
        f"--client-ca-file={CA}",
        f"--token-auth-file={STATE}/tokens.csv",
        f"--requestheader-client-ca-file={STATE}/front-proxy.crt",
        "--requestheader-username-headers=X-Remote-User",
        "--authorization-mode=Node,RBAC",
        "--enable-admission-plugins=NodeRestriction",
        f"--service-account-key-file={signing_key}",
        f"--service-account-signing-key-file={signing_key}",
        "--service-account-issuer=https://kubernetes.default.svc",
        # For `kubectl logs` and `kubectl exec`.
        "--kubelet-preferred-address-types=InternalIP",
        f"--kubelet-client-certificate={KUBECONFIG}.crt",
        f"--kubelet-client-key={KUBECONFIG}.key",
    )
    await api_server.wait_until(lambda: _answers("/readyz"))

    common = [f"--kubeconfig={KUBECONFIG}", "--secure-port=0", "--leader-elect=false"]
    start("kube-scheduler", "kube-scheduler", *common)
    controllers = start(
        "kube-controller-manager",
        "kube-controller-manager",
        *common,
        f"--root-ca-file={CA}",
        f"--service-account-private-key-file={signing_key}",
        f"--flex-volume-plugin-dir={STATE}/flex-volumes",
    )
    await controllers.wait_until(
        lambda: _answers("/api/v1/namespaces/default/serviceaccounts/default")
    )


async def _answers(path):
    async with admin_api() as api:
        try:
            await api.call("GET", path)
        except (aiohttp.ClientError, Rejected):
            return False
        return True
