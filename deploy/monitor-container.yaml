        # The monitor. It runs the image's npu-trace, or else the one in the node's /usr/bin.
        - name: monitor
          image: debian:stable-slim
          command: [npu-trace]
          args: [monitor, --all, --prometheus, "0.0.0.0:9410", --on-slow-step, 1.5x, --on-hang, 120s, --dump-dir, /var/lib/npu-trace]
          ports:
            - name: metrics
              containerPort: 9410
          env:
            - name: LD_LIBRARY_PATH
              value: /usr/local/Ascend/driver/lib64/driver:/usr/local/Ascend/driver/lib64/common:/usr/local/Ascend/driver/lib64
            - name: PATH
              value: /usr/local/bin:/usr/bin:/bin:/node/usr/bin
            - name: NPU_TRACE_HOST_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
          securityContext:
            privileged: true
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
          volumeMounts:
            - { name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true }
            - { name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true }
            - { name: programs, mountPath: /node/usr/bin, readOnly: true }
            - { name: dumps, mountPath: /var/lib/npu-trace }
      volumes:
        - name: programs
          hostPath: { path: /usr/bin, type: Directory }
        - name: dumps
          hostPath: { path: /var/lib/npu-trace, type: DirectoryOrCreate }
