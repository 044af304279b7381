apiVersion: v2
name: kube-placement-extender
description: A second kube-scheduler whose extender places pods by their local volumes and policies
type: application
version: 0.2.0
appVersion: 0.2.0
