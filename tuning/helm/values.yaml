# Build it from tuning/Dockerfile, and push it to a registry of your own.
image: ringlane:0.1.0
imagePullSecrets: []

replicas: 3
# The first pods are the voters. It cannot be more than `replicas`.
voters: 3

# A node runs a shard for each CPU, and takes at most half of the memory unless settings.memory says otherwise.
resources:
  requests: {cpu: 2, memory: 2Gi}
  limits: {cpu: 2, memory: 2Gi}

storage:
  size: 100Gi
  # Empty for the default class. It should give XFS or ext4.
  className: ""

# Options and broker settings, by their names in the settings file, such as `log.retention.hours: 24`.
settings: {}

# The label of a Kubernetes node that gives its pod's rack. Reading it takes a ClusterRole. Empty for no racks.
rackLabel: topology.kubernetes.io/zone
# Turn it off only to try the chart on fewer hosts than pods.
onePodPerHost: true
nodeSelector: {}
tolerations: []
podAnnotations: {}
clusterDomain: cluster.local

# Names of Secrets in the release's namespace.
secrets:
  # With the key `secret`, which nodes prove to each other. If empty, the chart generates one.
  cluster: ""
  # With `tls.crt`, `tls.key` and `ca.crt`. It turns on TLS for clients, between nodes and on the admin port.
  tls: ""
  # With `username` and `password`. It makes that the first user, and turns on logins and ACLs.
  admin: ""

seccomp:
  # Whether a DaemonSet copies the profile to each host. Otherwise put it there yourself, as ringlane.json.
  install: true
  directory: /var/lib/kubelet/seccomp

# For hosts whose containers may lock less than 512 KiB: start as root, raise the limit, and then drop every right.
raiseMemlock: false
