{{- if not .Values.secrets.cluster }}
{{- $name := print .Release.Name "-cluster" }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  annotations:
    # The volumes outlive the release too.
    helm.sh/resource-policy: keep
# A tool that renders without `lookup` then fails, and does not split the cluster with a new secret.
immutable: true
data:
  secret: {{ dig "data" "secret" (randAlphaNum 48 | b64enc) $existing }}
{{- end }}
