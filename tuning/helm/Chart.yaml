apiVersion: v2
name: ringlane
description: A Kafka-compatible message broker that flushes every acknowledgement
version: 0.1.0
appVersion: 0.1.0
# The first to label each pod of a StatefulSet with its index.
kubeVersion: ">=1.28.0-0"
