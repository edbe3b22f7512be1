{{- if .Values.seccomp.install }}
{{- $name := print .Release.Name "-seccomp" }}
{{- $profile := include "ringlane.profile" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  {{ $profile }}: {{ .Files.Get "seccomp.json" | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/instance: {{ quote .Release.Name }}, app.kubernetes.io/component: seccomp}
  template:
    metadata:
      labels: {app.kubernetes.io/instance: {{ quote .Release.Name }}, app.kubernetes.io/component: seccomp}
    spec:
      {{- include "ringlane.hosts" . | nindent 6 }}
      terminationGracePeriodSeconds: 1
      securityContext:
        # The host's directory belongs to root.
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: install
          image: {{ .Values.image | quote }}
          command:
            - sh
            - -ec
            - |
              install -m 644 /profile/{{ $profile }} /host/$POD_NAME.tmp
              mv /host/$POD_NAME.tmp /host/{{ $profile }}
              exec sleep infinity
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          resources:
            requests: {cpu: 1m, memory: 4Mi}
            limits: {memory: 32Mi}
          securityContext: {{- include "ringlane.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: profile, mountPath: /profile, readOnly: true}
            - {name: host, mountPath: /host}
      volumes:
        - {name: profile, configMap: {name: {{ $name }}}}
        - {name: host, hostPath: {path: {{ quote .Values.seccomp.directory }}, type: DirectoryOrCreate}}
{{- end }}
