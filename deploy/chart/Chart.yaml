apiVersion: v2
name: preheat
description: A shared cache of model weights, and a warm folder on every node.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
