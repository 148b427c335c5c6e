# Runs etcd, the API server, the controllers and the scheduler on the host `front`. $1 is the folder of those programs.
set -e
PATH="$1:$PATH"
mkdir /run/control
cd /run/control

printf '%s\n' admin,admin,1,system:masters tester,tester,2 >tokens
ssh-keygen -q -m PEM -t rsa -N '' -f accounts
etcd --data-dir etcd --log-level error --logger zap &
kube-apiserver --allow-privileged --etcd-servers http://127.0.0.1:2379 --advertise-address 10.77.0.100 \
    --cert-dir certificates --token-auth-file tokens --authorization-mode RBAC \
    --service-account-key-file accounts --service-account-signing-key-file accounts \
    --service-account-issuer https://front --service-cluster-ip-range 10.99.0.0/24 &

# The controllers give up if the API server takes long to start.
until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 1; done
options="--kubeconfig $KUBECONFIG --leader-elect=false --secure-port 0"
kube-controller-manager $options --controllers daemonset,job,serviceaccount,root-ca-cert-publisher,garbagecollector,nodelifecycle &
kube-scheduler $options &
wait
