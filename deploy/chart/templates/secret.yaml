{{- $auth := .Values.auth }}
{{- if and $auth.token (eq (trim $auth.token) (trim $auth.writeToken)) }}
{{- fail "auth.writeToken has to differ from auth.token." }}
{{- end }}
{{- if not $auth.existingSecret }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "preheat.name" .) | dig "data" "PREHEAT_TOKEN" "" }}
apiVersion: v1
kind: Secret
metadata: {{- include "preheat.metadata" (list . "") | nindent 2 }}
data:
  # Shaped like the hub's tokens, because llama.cpp sends no other.
  PREHEAT_TOKEN: {{ coalesce (trim $auth.token | b64enc) $installed (print "hf_" (randAlphaNum 40) | b64enc) | quote }}
  {{- with $auth.writeToken }}
  PREHEAT_WRITE_TOKEN: {{ trim . | b64enc | quote }}
  {{- end }}
{{- else if or $auth.token $auth.writeToken }}
{{- fail "auth.existingSecret takes the place of auth.token and auth.writeToken. Set it or them." }}
{{- end }}
