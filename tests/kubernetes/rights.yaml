# The rights that docs/jobs.md asks for, and no others. npu-trace runs with these.
apiVersion: v1
kind: Namespace
metadata: { name: npu-trace }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: tester, namespace: default }
rules:
  - { apiGroups: [""], resources: [pods], verbs: [list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: tester, namespace: npu-trace }
rules:
  - { apiGroups: [""], resources: [pods], verbs: [get, list] }
  - { apiGroups: [""], resources: [pods/exec], verbs: [get, create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: tester, namespace: default }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: tester }
subjects: [{ kind: User, name: tester }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: tester, namespace: npu-trace }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: tester }
subjects: [{ kind: User, name: tester }]
