{{- if not .Values.existingSecret }}
{{- $earlier := lookup "v1" "Secret" (include "ringwatch.namespace" .) (include "ringwatch.fullname" .) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "ringwatch.metadata" (list .) | nindent 2 }}
data:
  {{- range list "token" "probe-token" "status-token" }}
  {{ . }}: {{ dig "data" . (randAlphaNum 48 | b64enc) $earlier }}
  {{- end }}
{{- end }}
