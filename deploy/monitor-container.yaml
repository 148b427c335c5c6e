        # The monitor. It runs the node's own npu-trace; with an image that has one, drop the volume `program`.
        - name: monitor
          image: debian:stable-slim
          command: [/usr/bin/npu-trace]
          args: [monitor, --all, --prometheus, "0.0.0.0:9410", --on-slow-step, 1.5x, --on-hang, 120s, --dump-dir, /var/lib/npu-trace]
          ports:
            - name: metrics
              containerPort: 9410
          env:
            - name: LD_LIBRARY_PATH
              value: /usr/local/Ascend/driver/lib64/driver:/usr/local/Ascend/driver/lib64/common:/usr/local/Ascend/driver/lib64
          securityContext:
            privileged: true
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
          volumeMounts:
            - { name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true }
            - { name: program, mountPath: /usr/bin/npu-trace, readOnly: true }
            - { name: dumps, mountPath: /var/lib/npu-trace }
      volumes:
        - name: program
          hostPath: { path: /usr/bin/npu-trace, type: File }
        - name: dumps
          hostPath: { path: /var/lib/npu-trace, type: DirectoryOrCreate }
