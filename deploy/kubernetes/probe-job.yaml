# Probes the cluster once, through the agents of a release and namespace called `ringwatch`. Set the image, and:
#
#   kubectl create --namespace ringwatch --filename probe-job.yaml
#   kubectl logs --namespace ringwatch --follow job/ringwatch-probe
#
# The Job completes only if every node passed. It needs no GPU, since the agents run the rings.
apiVersion: batch/v1
kind: Job
metadata:
  name: ringwatch-probe
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      hostNetwork: true # as the agents have; the pods' own network may not reach the nodes
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      enableServiceLinks: false # the Service would show up as RINGWATCH_* variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: probe
          image: registry.example.com/ringwatch:VERSION # the agents' own
          args:
            - probe
            # - --nodes=gpu[01-16]
            # - --soak=10m           # with --nodes; they may be cordoned, since this pod can run anywhere
          env:
            - name: RINGWATCH_AGENT
              value: ringwatch.ringwatch.svc:19476 # the chart's Service: any agent will do
            - name: RINGWATCH_PROBE_TOKEN
              valueFrom:
                secretKeyRef: {name: ringwatch, key: probe-token}
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
