{{- with .Values.serviceMonitor }}
{{- if .enabled }}
{{- if not (or .secretKey $.Values.publicMetrics) }}
{{- fail "/metrics needs a key; name a monitor key in serviceMonitor.secretKey, or set publicMetrics" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "metadata" $ | nindent 2 }}
    {{- with .labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "selector" $ | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .interval }}
      {{- with .secretKey }}
      authorization:
        credentials: {name: {{ quote $.Values.secret }}, key: {{ quote . }}}
      {{- end }}
      # Its labels change with every adapter that comes or goes, and each change is a new series.
      metricRelabelings:
        - {sourceLabels: [__name__], regex: "vllm:lora_requests_info", action: drop}
{{- end }}
{{- end }}
