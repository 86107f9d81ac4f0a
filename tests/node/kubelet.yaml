kind: KubeletConfiguration
apiVersion: kubelet.config.k8s.io/v1beta1
containerRuntimeEndpoint: unix://@STATE@/containerd.sock
authentication:
  x509:
    clientCAFile: "@STATE@/ca.pem"
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
protectKernelDefaults: true
resolvConf: ""
volumePluginDir: /var/lib/flex
# No image can be pulled again, and the disk is the host's to watch.
imageGCHighThresholdPercent: 100
evictionHard:
  memory.available: 100Mi
# So that a test need not wait a minute for a full volume to be noticed.
volumeStatsAggPeriod: 5s
