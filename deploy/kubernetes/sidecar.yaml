# A training job with a foreread of its own. Needs Kubernetes 1.29 or later.
# Set the two images, the claim's name and the job's user.
apiVersion: v1
kind: ConfigMap
metadata:
  name: foreread-sidecar
data:
  # The cache size and the limits follow an edit without a restart.
  foreread.toml: |
    version = 1
    cache-dir = "/cache/foreread"
    cache-size = "50GiB"
    memory = "256MiB"
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      # Lets foreread tell the loader's workers apart, and see their groups.
      shareProcessNamespace: true
      # The trainer stops first, and foreread must still have time to unmount.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      initContainers:
        - name: foreread
          image: foreread:0.1.0
          # This makes it a sidecar: ready before the trainer starts, and stopped after it ends.
          restartPolicy: Always
          args: [mount, /source, /data/nas, --allow-other, --read-only, --config, /etc/foreread/foreread.toml]
          securityContext:
            # Kubernetes allows Bidirectional propagation to no other container.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          startupProbe:
            exec:
              command: [foreread, status, /data/nas]
            periodSeconds: 1
            timeoutSeconds: 15
            failureThreshold: 120
          # Patient, since a restart fails the job's reads. The probe does not wait for the NAS.
          livenessProbe:
            exec:
              command: [foreread, status, /data/nas]
            periodSeconds: 30
            timeoutSeconds: 15
            failureThreshold: 10
          # No CPU limit: it would throttle reads, and the seed search uses only idle cores.
          resources:
            requests: {cpu: "1", memory: 1Gi, ephemeral-storage: 55Gi}
          volumeMounts:
            - {name: source, mountPath: /source, readOnly: true}
            - {name: data, mountPath: /data, mountPropagation: Bidirectional}
            - {name: cache, mountPath: /cache}
            - {name: config, mountPath: /etc/foreread, readOnly: true}
      containers:
        - name: trainer
          image: my-trainer
          command: [python, train.py, --data, /data/nas]
          securityContext:
            runAsUser: 1000
            runAsGroup: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The mount point's parent: a subPath would stay dead after the sidecar restarts.
            - {name: data, mountPath: /data, mountPropagation: HostToContainer}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: source
          persistentVolumeClaim: {claimName: datasets, readOnly: true}
        - name: data
          emptyDir: {}
        - name: cache
          emptyDir: {}
        - name: config
          configMap: {name: foreread-sidecar}
        - name: shm
          emptyDir: {medium: Memory}
