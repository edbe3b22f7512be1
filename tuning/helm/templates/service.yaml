apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "ringlane.brokerLabels" . | nindent 4 }}
spec:
  clusterIP: None
  # A pod must be found by its name in order to become ready, and it may serve clients while it catches up.
  publishNotReadyAddresses: true
  selector: {{- include "ringlane.brokerLabels" . | nindent 4 }}
  ports:
    - {name: kafka, port: 9092, targetPort: kafka}
    - {name: cluster, port: 9192, targetPort: cluster}
    - {name: admin, port: 9644, targetPort: admin}
