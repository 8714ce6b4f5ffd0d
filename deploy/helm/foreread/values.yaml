# docs/operating/kubernetes.md explains these values.
image: foreread:0.1.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# What pods may use. Each source has one mount, one cache and one budget on each node.
sources: {}
#  datasets:
#    path: /mnt/nas/datasets                        # pods name this, or a directory in it
#    volume: {nfs: {server: nas, path: /datasets}}  # default: `path` on the node
#    writable: false
#    namespaces: [vision]                           # default: all
#    settings: {cache-size: 1TiB}                   # over those below

# On each node. Every source has a directory of its own in it.
cacheDirectory: /var/cache/foreread-csi

# The config file of each source's mount: see docs/configuration.md.
settings:
  cache-size: 200GiB
  memory: 1GiB

# A Valkey that all nodes share. Each entry is a key of a Secret, as in {name: valkey, key: url}.
sharedCache:
  url: {}
  # If it is empty, the chart makes one.
  key: {}
  ca: {}

# The NAS trusts a pod's ids, and a pod chooses its own. This policy limits the choice.
admission:
  enabled: true
  # If it has any entry, a namespace may use only the ids that are listed for it.
  ids: {}
  #  vision: {users: [1000], groups: [1000, 2000]}
  # Keeps an image's /etc/group from adding groups. It needs Kubernetes 1.33, and containerd 2 or CRI-O 1.31.
  strictGroups: false

kubeletDirectory: /var/lib/kubelet
# Where the mounts lie on each node.
mountDirectory: /var/lib/foreread
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
priorityClassName: system-node-critical
# For each mount. Give it no CPU limit, which would throttle reads.
resources:
  requests: {cpu: "1", memory: 3Gi}
