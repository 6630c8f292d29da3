apiVersion: v2
name: kvgate
description: The front door of LLM clusters that run prefill and decode on separate engines
type: application
version: 0.2.0
appVersion: 0.2.0
# For preStop's sleep action.
kubeVersion: ">=1.30.0-0"
