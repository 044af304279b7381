"""A kubeconfig's `auth-provider: oidc`, renewed as kubectl renews it.

kubernetes-asyncio's own renewal does not verify the issuer's certificate.
"""

import base64
import json
import re
import shutil
import ssl
import tempfile
from pathlib import Path

import aiohttp
import structlog
from yarl import URL

from extender.kube.fields import Fields, Json

log = structlog.get_logger()

ISSUER_TIMEOUT = 30.0


async def id_token(entry: Json, kubeconfig: Path | None, needed_until: float) -> str:
    """Renews one that would expire, both in `entry` and in the file that it came from."""
    provider = Fields(entry, "auth-provider")
    if (name := provider.required_text("name")) != "oidc":
        raise ValueError(f"auth-provider {name} is not supported; use an exec plugin")
    config = provider.child("config")
    token = config.text("id-token")
    if token and (_expiry(token) > needed_until or not config.text("refresh-token")):
        return token
    reply = await _refresh(config)
    renewed = {
        "id-token": reply.required_text("id_token"),
        "refresh-token": reply.text("refresh_token") or config.text("refresh-token"),
    }
    replacements = {config.text(key): new for key, new in renewed.items() if config.text(key)}
    config.data |= renewed
    if kubeconfig:
        try:
            _replace_in(kubeconfig.resolve(), replacements)
        except OSError as error:
            log.warning("cannot save the renewed tokens", file=str(kubeconfig), error=str(error))
    return renewed["id-token"]


def _expiry(token: str) -> float:
    try:
        _, claims, _ = token.split(".")
        return float(json.loads(base64.urlsafe_b64decode(claims + "==")).get("exp", 0))
    except ValueError as error:
        raise ValueError("the id-token is not a JWT") from error


async def _refresh(config: Fields) -> Fields:
    issuer = URL(config.required_text("idp-issuer-url").rstrip("/"))
    grant = {"grant_type": "refresh_token", "refresh_token": config.required_text("refresh-token")}
    client, secret = config.required_text("client-id"), config.text("client-secret")
    tls = ssl.create_default_context(
        cafile=config.text("idp-certificate-authority") or None,
        cadata=base64.b64decode(config.text("idp-certificate-authority-data")).decode() or None,
    )
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=tls),
        timeout=aiohttp.ClientTimeout(ISSUER_TIMEOUT),
        trust_env=True,
    ) as session:
        discovery = issuer / ".well-known/openid-configuration"
        async with session.get(discovery, raise_for_status=True) as reply:
            endpoint = Fields(await reply.json(), "discovery").required_text("token_endpoint")
        # Issuers differ in where they take the client's credentials.
        basic = "Basic " + base64.b64encode(f"{client}:{secret}".encode()).decode()
        in_form = {"client_id": client} | ({"client_secret": secret} if secret else {})
        for headers, form in (({"Authorization": basic}, grant), ({}, grant | in_form)):
            async with session.post(endpoint, headers=headers, data=form) as reply:
                if reply.ok:
                    return Fields(await reply.json(), "the issuer's reply")
    raise ValueError(f"{issuer} did not renew the id-token (HTTP {reply.status}); log in again")


def _replace_in(file: Path, replacements: dict[str, str]) -> None:
    """An issuer may accept a refresh token only once, and kubectl needs the next one."""
    content = file.read_bytes()
    for old, new in replacements.items():
        whole_value = rb"(?<=[\s\"'])" + re.escape(old.encode()) + rb"(?![^\s\"',}])"
        content = new.encode().join(re.split(whole_value, content))
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        (draft := Path(folder, file.name)).write_bytes(content)
        shutil.copymode(file, draft)
        draft.replace(file)
