# One foreread on each node, shared by its jobs, with a cache that outlives them.
# Set the image, the claim's name (it must allow many nodes) and the cache's disk.
# daemonset-job.yaml is a job that reads from it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: foreread-node
data:
  # The cache size and the limits follow an edit without a restart.
  foreread.toml: |
    version = 1
    cache-dir = "/cache/foreread"
    cache-size = "200GiB"
    memory = "1GiB"
    metrics-addr = ":9567"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: foreread
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: foreread}
  # Replacing the pod fails the reads of the node's jobs, so you choose when.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: foreread}
    spec:
      # Lets foreread tell jobs and their workers apart, and see their groups.
      hostPID: true
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: foreread
          image: foreread:0.1.0
          args: [mount, /source, /data/nas, --allow-other, --read-only, --config, /etc/foreread/foreread.toml]
          securityContext:
            # Kubernetes allows Bidirectional propagation to no other container.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          ports:
            - {name: metrics, containerPort: 9567}
          startupProbe:
            exec:
              command: [foreread, status, /data/nas]
            periodSeconds: 1
            timeoutSeconds: 15
            failureThreshold: 120
          # Patient, since a restart fails the jobs' reads. The probe does not wait for the NAS.
          livenessProbe:
            exec:
              command: [foreread, status, /data/nas]
            periodSeconds: 30
            timeoutSeconds: 15
            failureThreshold: 10
          # No CPU limit: it would throttle reads, and the seed search uses only idle cores.
          resources:
            requests: {cpu: "2", memory: 3Gi}
          volumeMounts:
            - {name: source, mountPath: /source, readOnly: true}
            - {name: data, mountPath: /data, mountPropagation: Bidirectional}
            - {name: cache, mountPath: /cache}
            - {name: config, mountPath: /etc/foreread, readOnly: true}
      volumes:
        - name: source
          persistentVolumeClaim: {claimName: datasets, readOnly: true}
        - name: data
          hostPath: {path: /mnt/foreread, type: DirectoryOrCreate}
        - name: cache
          hostPath: {path: /var/cache/foreread-node, type: DirectoryOrCreate}
        - name: config
          configMap: {name: foreread-node}
