# Holds a pod until its weights are in /model/weights, fetched through the servers of a release
# named `preheat`. The engine needs no Preheat. Replace both images.
apiVersion: v1
kind: Pod
metadata:
  name: engine
spec:
  securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
  volumes:
    - {name: model, emptyDir: {}}
  initContainers:
    - name: weights
      image: YOUR-PREHEAT-IMAGE
      args: [export, "hf://HuggingFaceTB/SmolLM2-135M-Instruct", /model/weights, --link]
      env:
        # On the same volume, so that the files are linked, not copied, and a retry resumes.
        - {name: PREHEAT_CACHE, value: /model/cache}
        - name: PREHEAT_SERVERS
          valueFrom:
            configMapKeyRef: {name: preheat-client, key: PREHEAT_SERVERS}
        - name: PREHEAT_TOKEN
          valueFrom:
            secretKeyRef: {name: preheat, key: PREHEAT_TOKEN}
      volumeMounts:
        - {name: model, mountPath: /model}
  containers:
    - name: engine
      image: YOUR-ENGINE-IMAGE
      args: [--model, /model/weights]
      volumeMounts:
        - {name: model, mountPath: /model, readOnly: true}
