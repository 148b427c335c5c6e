# The daemons and the test's own steps use this as it is. npu-trace gets a copy with the token `tester`.
apiVersion: v1
kind: Config
current-context: test
clusters:
  - { name: test, cluster: { server: "https://10.77.0.100:6443", insecure-skip-tls-verify: true } }
contexts:
  - { name: test, context: { cluster: test, user: test } }
users:
  - { name: test, user: { token: admin } }
