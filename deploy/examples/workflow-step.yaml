# A step that puts a plan's weights on a volume for the steps after it, which mount the claim and
# set PREHEAT_CACHE likewise. Any workflow engine can run this container. Replace the image, and
# make the claim `weights` first.
apiVersion: v1
kind: ConfigMap
metadata:
  name: weights-plan
data:
  plan.yaml: |
    models:
      - source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
        whole: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: weights
spec:
  backoffLimit: 3 # a retry fetches only what is still missing
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # or each mount makes the cache's files writable
      volumes:
        - {name: plan, configMap: {name: weights-plan}}
        - {name: weights, persistentVolumeClaim: {claimName: weights}}
      containers:
        - name: preload
          image: YOUR-PREHEAT-IMAGE
          args: [preload, /etc/preheat/plan.yaml]
          env:
            - {name: PREHEAT_CACHE, value: /weights}
            - name: PREHEAT_SERVERS
              valueFrom:
                configMapKeyRef: {name: preheat-client, key: PREHEAT_SERVERS}
            - name: PREHEAT_TOKEN
              valueFrom:
                secretKeyRef: {name: preheat, key: PREHEAT_TOKEN}
          volumeMounts:
            - {name: plan, mountPath: /etc/preheat, readOnly: true}
            - {name: weights, mountPath: /weights}
