apiVersion: v2
name: kube-placement-extender
description: "Schedules Kubernetes pods that use local disks: it keeps nodes from being overfilled, and says why a pod waits"
type: application
version: 0.2.0
appVersion: 0.2.0
