{{- $domain := include "ringlane.domain" . }}
{{- $secrets := .Values.secrets }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $secrets.tls) }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "ringlane.brokerLabels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ .Release.Name }}
  # No pod is ready until it has found the other voters, so none may wait for the one before.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "ringlane.brokerLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ringlane.brokerLabels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "ringlane.hosts" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}
      # A node needs up to 10 s to hand its partitions over and stop.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise every start would walk all the data, and open private files to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- if .Values.onePodPerHost }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "ringlane.brokerLabels" . | nindent 18 }}
      {{- end }}
      {{- if .Values.rackLabel }}
      topologySpreadConstraints:
        - topologyKey: {{ .Values.rackLabel }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "ringlane.brokerLabels" . | nindent 14 }}
      initContainers:
        - name: rack
          image: {{ .Values.image | quote }}
          command:
            - sh
            - -ec
            - |
              node=$(curl --silent --show-error --fail --max-time 10 --retry 5 --cacert /etc/ringlane/api/ca.crt \
                  --oauth2-bearer "$(cat /etc/ringlane/api/token)" "https://kubernetes.default.svc/api/v1/nodes/$NODE")
              printf %s "$node" | jq --raw-output '.metadata.labels[env.LABEL] // empty | "broker.rack = \(tojson)"' \
                  >/etc/ringlane/rack/rack.toml
          env:
            - {name: LABEL, value: {{ .Values.rackLabel | quote }}}
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          # The same as the broker's, since a pod has whole CPUs to itself only if every container has limits.
          resources: {{ toJson .Values.resources }}
          securityContext: {{- include "ringlane.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: api, mountPath: /etc/ringlane/api, readOnly: true}
            - {name: rack, mountPath: /etc/ringlane/rack}
      {{- end }}
      containers:
        - name: broker
          image: {{ .Values.image | quote }}
          {{- if .Values.raiseMemlock }}
          command: [prlimit, --memlock=8388608, setpriv, --reuid=10001, --regid=10001, --clear-groups, --inh-caps=-all, ringlane]
          {{- else }}
          command: [ringlane]
          {{- end }}
          args:
            - serve
            - --node-id=$(POD_INDEX)
            - --data-dir=/var/lib/ringlane/data
            - --voters={{ include "ringlane.voters" . }}
            {{- if $secrets.admin }}
            - --listen={{ ternary "sasl_plaintext" "sasl_ssl" (empty $secrets.tls) }}://0.0.0.0:9092
            - --set=authorizer.enable=true
            {{- else }}
            - --listen={{ ternary "plaintext" "ssl" (empty $secrets.tls) }}://0.0.0.0:9092
            {{- end }}
            - --advertise=$(POD_NAME).{{ $domain }}:9092
            - --cluster-listen=0.0.0.0:9192
            - --cluster-advertise=$(POD_NAME).{{ $domain }}:9192
            - --cluster-secret=/etc/ringlane/cluster/secret
            - --admin-listen=0.0.0.0:9644
            {{- if .Values.rackLabel }}
            - --config=/etc/ringlane/rack/rack.toml
            {{- end }}
            {{- if $secrets.tls }}
            - --tls-cert=/etc/ringlane/tls/tls.crt
            - --tls-key=/etc/ringlane/tls/tls.key
            - --cluster-tls-ca=/etc/ringlane/tls/ca.crt
            - --set=admin.tls.enable=true
            {{- end }}
            {{- range $name, $value := .Values.settings }}
            {{- /* Helm would print a large number with an exponent. */}}
            - {{ printf "--set=%s=%s" $name (ternary (toString $value) (toJson $value) (kindIs "string" $value)) | quote }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_INDEX, valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}}
            {{- with $secrets.admin }}
            - {name: ADMIN_NAME, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: username}}}
            - {name: ADMIN_PASSWORD, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}}
            - {name: RINGLANE_BOOTSTRAP_USER, value: "$(ADMIN_NAME):$(ADMIN_PASSWORD)"}
            {{- end }}
          ports:
            - {name: kafka, containerPort: 9092}
            - {name: cluster, containerPort: 9192}
            - {name: admin, containerPort: 9644}
          livenessProbe:
            httpGet: {path: /live, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Not /ready: rolling updates and the disruption budget go on to the next pod once this one is ready.
          readinessProbe:
            httpGet: {path: /healthy, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          resources: {{ toJson .Values.resources }}
          securityContext:
            {{- if .Values.raiseMemlock }}
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [SYS_RESOURCE, SETUID, SETGID]}
            {{- else }}
            {{- include "ringlane.unprivileged" . | nindent 12 }}
            {{- end }}
            seccompProfile: {type: Localhost, localhostProfile: {{ include "ringlane.profile" . }}}
          volumeMounts:
            - {name: data, mountPath: /var/lib/ringlane}
            - {name: cluster, mountPath: /etc/ringlane/cluster, readOnly: true}
            {{- if .Values.rackLabel }}
            - {name: rack, mountPath: /etc/ringlane/rack, readOnly: true}
            {{- end }}
            {{- if $secrets.tls }}
            - {name: tls, mountPath: /etc/ringlane/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: cluster
          secret: {secretName: {{ $secrets.cluster | default (print .Release.Name "-cluster") | quote }}, defaultMode: 288}
        {{- with $secrets.tls }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 288}
        {{- end }}
        {{- if .Values.rackLabel }}
        - {name: rack, emptyDir: {}}
        # Only the container that looks up the rack gets a token.
        - name: api
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 600}
              - configMap: {name: kube-root-ca.crt}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.storage.size | quote }}}
