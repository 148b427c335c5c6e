apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# Only the test's own hosts can reach it.
authentication:
  anonymous: { enabled: true }
  webhook: { enabled: false }
authorization: { mode: AlwaysAllow }
resolvConf: /run/resolv.conf
makeIPTablesUtilChains: false
oomScoreAdj: 0
# The machine's memory, disks and swap are not the node's business.
failSwapOn: false
localStorageCapacityIsolation: false
evictionHard: { memory.available: "0%" }
imageGCHighThresholdPercent: 100
