# Gives `npu-trace --kube` a way onto each node. The pods only sleep: npu-trace copies itself in through
# `kubectl exec`, so any image with glibc and a POSIX shell will do. The node's driver is mounted for DCMI, which
# reads the devices' counters, and its cgroups for the limits and the throttling of the job's pods.
#
# Whoever may exec into these pods is root on the nodes. Grant that in this namespace with care.
apiVersion: v1
kind: Namespace
metadata:
  name: npu-trace
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: npu-trace
  namespace: npu-trace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: npu-trace
  template:
    metadata:
      labels:
        app.kubernetes.io/name: npu-trace
    spec:
      hostPID: true
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      tolerations:
        - operator: Exists
      containers:
        - name: npu-trace
          image: debian:stable-slim
          command: [sleep, infinity]
          env:
            - name: LD_LIBRARY_PATH
              value: /usr/local/Ascend/driver/lib64/driver:/usr/local/Ascend/driver/lib64/common:/usr/local/Ascend/driver/lib64
            - name: NPU_TRACE_HOST_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
          securityContext:
            privileged: true
          resources:
            requests:
              cpu: 10m
              memory: 16Mi
          volumeMounts:
            - { name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true }
            - { name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true }
      volumes:
        - name: driver
          hostPath: { path: /usr/local/Ascend/driver, type: DirectoryOrCreate }
        - name: cgroups
          hostPath: { path: /sys/fs/cgroup, type: Directory }
