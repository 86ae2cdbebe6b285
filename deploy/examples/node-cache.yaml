# Holds a pod until the node cache has its model, and then reads it in place at /model/weights.
# The node cache's plan lists the model with `whole: true`. Replace both images.
apiVersion: v1
kind: Pod
metadata:
  name: engine
spec:
  securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
  volumes:
    - {name: model, emptyDir: {}}
    - name: cache
      hostPath: {path: /var/cache/preheat, type: DirectoryOrCreate}
  initContainers:
    - name: weights
      image: YOUR-PREHEAT-IMAGE
      command:
        - sh
        - -c
        - |
          trap 'exit 143' TERM
          until folder=$(preheat pull "$SOURCE"); do sleep 2; done
          ln -sfn "$folder" /model/weights
      env:
        - {name: SOURCE, value: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
        - {name: PREHEAT_CACHE, value: /var/cache/preheat}
        - {name: PREHEAT_OFFLINE, value: "1"}
      volumeMounts:
        - {name: model, mountPath: /model}
        - {name: cache, mountPath: /var/cache/preheat, readOnly: true}
  containers:
    - name: engine
      image: YOUR-ENGINE-IMAGE
      args: [--model, /model/weights]
      volumeMounts:
        - {name: model, mountPath: /model, readOnly: true}
        - {name: cache, mountPath: /var/cache/preheat, readOnly: true}
