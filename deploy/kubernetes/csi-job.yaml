# A training job that reads through the CSI driver (deploy/helm/foreread). Set the image, the user and the path.
apiVersion: batch/v1
kind: Job
metadata:
  name: train-from-volume
spec:
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: my-trainer
          # `foreread run` adds the scout. Leave it out if the image has no foreread.
          command: [foreread, run, /data, --, python, train.py, --data, /data]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: data
          csi:
            driver: foreread
            readOnly: true
            volumeAttributes: {path: /mnt/nas/datasets/images}
        - name: shm
          emptyDir: {medium: Memory}
