{{- $shared := .Values.sharedCache }}
{{- if and (not $shared.url) (or $shared.key $shared.ca) }}{{ fail "sharedCache has no url; name the Secret that holds it" }}{{ end }}
{{- if and $shared.url (not $shared.key) }}
{{- $shared = merge (dict "key" (dict "name" "foreread-shared-cache" "key" "key")) (omit $shared "key") }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace $shared.key.name }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $shared.key.name }}
data:
  # An upgrade keeps the key, or old and new pods would no longer share.
  key: {{ dig "data" "key" (randAlphaNum 64 | b64enc) $existing | quote }}
{{- end }}
{{- range $name, $source := .Values.sources }}
{{- $point := printf "/mounts/%s" (include "foreread.point" $source) }}
{{- $settings := dict "version" 1 "cache-dir" "/cache/foreread" }}
{{- if $shared.url }}{{ $_ := set $settings "shared-cache-name" $source.path }}{{ end }}
{{- range $layer := list $.Values.settings $source.settings }}
{{- range $key, $value := $layer }}{{ $_ := set $settings $key $value }}{{ end }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: foreread-mount-{{ $name }}
data:
  foreread.toml: |
    {{- range $key, $value := $settings }}
    {{ $key }} = {{ include "foreread.toml" $value }}
    {{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: foreread-mount-{{ $name }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: foreread-mount, app.kubernetes.io/component: {{ quote $name }}}
  # Replacing the pod fails the reads of the node's jobs, so you choose when.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: foreread-mount, app.kubernetes.io/component: {{ quote $name }}}
    spec:
      {{- include "foreread.pod" $ | nindent 6 }}
      # Lets foreread tell jobs and their workers apart, and see their groups.
      hostPID: true
      terminationGracePeriodSeconds: 60
      containers:
        - name: mount
          {{- include "foreread.container" $ | nindent 10 }}
          args: [mount, /source, {{ $point }}, --allow-other, --read-only={{ not $source.writable }}, --config, /etc/foreread/foreread.toml]
          env:
            # For `kubectl exec`.
            - {name: MOUNT, value: {{ $point }}}
            {{- with $shared.url }}
            - name: FOREREAD_SHARED_CACHE
              valueFrom: {secretKeyRef: {{ toJson . }}}
            {{- end }}
            {{- range $file := list "key" "ca" }}
            {{- if get $shared $file }}
            - {name: FOREREAD_SHARED_CACHE_{{ upper $file }}, value: /secrets/{{ $file }}/file}
            {{- end }}
            {{- end }}
          # There is no liveness probe: foreread restarts its own server, and a new container would end the volumes.
          startupProbe:
            exec:
              command: [foreread, status, {{ $point }}]
            periodSeconds: 2
            timeoutSeconds: 15
            failureThreshold: 300
          resources: {{ toJson $.Values.resources }}
          volumeMounts:
            # The node may mount the NAS, or mount it anew, after this pod has started.
            - {name: source, mountPath: /source, readOnly: {{ not $source.writable }}, mountPropagation: HostToContainer}
            - {name: mounts, mountPath: /mounts, mountPropagation: Bidirectional}
            - {name: cache, mountPath: /cache}
            - {name: config, mountPath: /etc/foreread, readOnly: true}
            {{- range $file := list "key" "ca" }}
            {{- if get $shared $file }}
            - {name: {{ $file }}, mountPath: /secrets/{{ $file }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - name: source
          {{- $source.volume | default (dict "hostPath" (dict "path" $source.path "type" "Directory")) | toYaml | nindent 10 }}
        - name: mounts
          hostPath: {path: {{ printf "%s/%s" $.Values.mountDirectory $name | toJson }}, type: DirectoryOrCreate}
        - name: cache
          hostPath: {path: {{ printf "%s/%s" $.Values.cacheDirectory $name | toJson }}, type: DirectoryOrCreate}
        - name: config
          configMap: {name: foreread-mount-{{ $name }}}
        {{- range $file := list "key" "ca" }}
        {{- with get $shared $file }}
        - name: {{ $file }}
          secret: {secretName: {{ toJson .name }}, defaultMode: 256, items: [{key: {{ toJson .key }}, path: file}]}
        {{- end }}
        {{- end }}
{{- end }}
