apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: foreread
spec:
  attachRequired: false
  volumeLifecycleModes: [Ephemeral]
  # The plugin needs the pod's namespace, and without this a pod could name another.
  podInfoOnMount: true
  # Otherwise a pod's fsGroup would make the kubelet, as root, hand it every file of the volume.
  fsGroupPolicy: None
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: foreread-plugin
data:
  sources.toml: |
    {{- include "foreread.sources" . | indent 4 }}
---
# It only binds directories of the mounts into pods, so it may be replaced at any time.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: foreread-plugin
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: foreread-plugin}
  template:
    metadata:
      labels: {app.kubernetes.io/name: foreread-plugin}
      annotations:
        # The plugin reads its sources once.
        checksum/sources: {{ include "foreread.sources" . | sha256sum | quote }}
    spec:
      {{- include "foreread.pod" . | nindent 6 }}
      containers:
        - name: plugin
          {{- include "foreread.container" . | nindent 10 }}
          args: [csi, --sources, /etc/foreread/sources.toml, --node, $(NODE), --socket, /registry/foreread.sock]
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          volumeMounts:
            - {name: pods, mountPath: {{ printf "%s/pods" .Values.kubeletDirectory | toJson }}, mountPropagation: Bidirectional}
            - {name: registry, mountPath: /registry}
            - {name: mounts, mountPath: /mounts, mountPropagation: HostToContainer}
            - {name: config, mountPath: /etc/foreread, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: pods
          hostPath: {path: {{ printf "%s/pods" .Values.kubeletDirectory | toJson }}, type: Directory}
        - name: registry
          hostPath: {path: {{ printf "%s/plugins_registry" .Values.kubeletDirectory | toJson }}, type: Directory}
        - name: mounts
          hostPath: {path: {{ toJson .Values.mountDirectory }}, type: DirectoryOrCreate}
        - name: config
          configMap: {name: foreread-plugin}
        - name: tmp
          emptyDir: {}
