{{/* The Service's name. A pod's is a name in it. */}}
{{- define "ringlane.domain" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "ringlane.brokerLabels" -}}
app.kubernetes.io/name: ringlane
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: broker
{{- end }}

{{- define "ringlane.voters" -}}
{{- if gt (int .Values.voters) (int .Values.replicas) }}
{{- fail "voters cannot be more than replicas" }}
{{- end }}
{{- range $id := until (int .Values.voters) }}
{{- if $id }},{{ end }}{{ $id }}@{{ $.Release.Name }}-{{ $id }}.{{ include "ringlane.domain" $ }}:9192
{{- end }}
{{- end }}

{{/* An installed profile is named after its contents, so that an upgrade leaves running pods' alone. */}}
{{- define "ringlane.profile" -}}
{{- if .Values.seccomp.install -}}
ringlane-{{ .Files.Get "seccomp.json" | sha256sum | trunc 12 }}.json
{{- else -}}
ringlane.json
{{- end }}
{{- end }}

{{- define "ringlane.hosts" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
automountServiceAccountToken: false
# Their variables would begin with RINGLANE_, as the broker's options do.
enableServiceLinks: false
{{- end }}

{{- define "ringlane.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}
