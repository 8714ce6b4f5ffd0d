# A training job that reads from its node's foreread (daemonset.yaml). Set the image and the user.
apiVersion: batch/v1
kind: Job
metadata:
  name: train-from-node
spec:
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      initContainers:
        # On a new node the job may start first. `stat -f` fails on a mount whose server is gone.
        - name: wait-for-foreread
          image: my-trainer
          command: [sh, -c, "until mountpoint -q /data/nas && stat -f /data/nas; do sleep 1; done"]
          securityContext: &unprivileged
            runAsUser: 1000
            runAsGroup: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, mountPropagation: HostToContainer}
      containers:
        - name: trainer
          image: my-trainer
          command: [python, train.py, --data, /data/nas]
          securityContext: *unprivileged
          volumeMounts:
            # The mount point's parent: a subPath would stay dead after foreread restarts.
            - {name: data, mountPath: /data, mountPropagation: HostToContainer}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: data
          hostPath: {path: /mnt/foreread, type: DirectoryOrCreate}
        - name: shm
          emptyDir: {medium: Memory}
