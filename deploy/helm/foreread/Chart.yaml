apiVersion: v2
name: foreread
description: A CSI driver that gives pods a NAS's files through a cache on each node
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
