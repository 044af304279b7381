apiVersion: v1
kind: Namespace
metadata:
  name: kube-placement-extender
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
    # HwameiStor's webhook must never send the scheduler's own pods to the scheduler.
    hwameistor.io/webhook: ignore
