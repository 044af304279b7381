FROM python:3.11-slim-bookworm AS build
WORKDIR /src
COPY requirements.txt ./
RUN python -m venv /opt/extender \
    && /opt/extender/bin/pip install --no-cache-dir --no-deps --requirement requirements.txt
COPY pyproject.toml README.md ./
COPY manifests/base/scheduler-config.yaml manifests/base/
COPY extender extender
# Compiled now: the root filesystem is read-only, and kubernetes-asyncio is slow to import without.
RUN /opt/extender/bin/pip install --no-cache-dir --no-deps . \
    && /opt/extender/bin/pip check \
    && /opt/extender/bin/pip uninstall --yes pip setuptools \
    && /opt/extender/bin/python -m compileall -q -f --invalidation-mode unchecked-hash /opt/extender/lib

FROM python:3.11-slim-bookworm
COPY --from=build /opt/extender /opt/extender
ENV PATH=/opt/extender/bin:$PATH
USER 65532:65532
# Blocked, a SIGTERM waits until Python has a handler for it. Otherwise PID 1 would drop it.
ENTRYPOINT ["env", "--block-signal=TERM", "extender"]
CMD ["serve"]
