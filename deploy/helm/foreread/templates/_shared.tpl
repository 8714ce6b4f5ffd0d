{{/* What the pods of the plugin and of the mounts have in common. */}}
{{- define "foreread.pod" -}}
automountServiceAccountToken: false
# A Service named foreread-… would otherwise add FOREREAD_* variables.
enableServiceLinks: false
priorityClassName: {{ toJson .Values.priorityClassName }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{- define "foreread.container" -}}
image: {{ toJson .Values.image }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
securityContext:
  # Kubernetes allows Bidirectional propagation to no other container.
  privileged: true
  runAsUser: 0
  readOnlyRootFilesystem: true
{{- end }}

{{/*
The name of a source's mount point. A mount outlives an upgrade, so the name changes with what the source is:
no new pod then gets the old files, or the old right to write.
*/}}
{{- define "foreread.point" -}}
{{ list .path .volume (not .writable) | toJson | sha256sum | trunc 12 }}
{{- end }}

{{- define "foreread.sources" -}}
{{- if not .Values.sources }}{{ fail "no path is allowed; add one, as with --set sources.datasets.path=/mnt/nas" }}{{ end }}
{{- range $name, $source := .Values.sources }}
[[source]]
path = {{ toJson $source.path }}
mount = "/mounts/{{ $name }}/{{ include "foreread.point" $source }}"
{{- if hasKey $source "namespaces" }}
namespaces = {{ toJson $source.namespaces }}
{{- end }}
{{- end }}
{{- end }}

{{/* A value as inline TOML. Helm's toToml would write each whole number as a float. */}}
{{- define "foreread.toml" -}}
{{- if kindIs "map" . -}}
{ {{ range $i, $key := keys . | sortAlpha }}{{ if $i }}, {{ end }}{{ $key }} = {{ include "foreread.toml" (get $ $key) }}{{ end }} }
{{- else if kindIs "slice" . -}}
[{{ range $i, $item := . }}{{ if $i }}, {{ end }}{{ include "foreread.toml" $item }}{{ end }}]
{{- else -}}
{{ toJson . }}
{{- end -}}
{{- end }}
