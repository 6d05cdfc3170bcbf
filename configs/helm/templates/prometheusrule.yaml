{{- with .Values.alerts }}
{{- if kindIs "bool" .enabled | ternary .enabled $.Values.serviceMonitor.enabled }}
{{- $own := printf "job=%q, namespace=%q" (.job | default $.Release.Name) $.Release.Namespace }}
{{- $file := $.Files.Get "files/alerts.yaml" | replace "job=\"adapter-server\"" $own | fromYaml }}
{{- $rules := list }}
{{- $unknown := .disabled }}
{{- range (first $file.groups).rules }}
{{- if not (has .alert $.Values.alerts.disabled) }}
{{- $_ := set .labels "service" $.Release.Name }}
{{- $_ := set .labels "namespace" $.Release.Namespace }}
{{- $rules = append $rules . }}
{{- end }}
{{- $unknown = without $unknown .alert }}
{{- end }}
{{- if $unknown }}
{{- fail (print "alerts.disabled has " $unknown ", which files/alerts.yaml lacks") }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "metadata" $ | nindent 2 }}
    {{- with .labels | default $.Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    - name: {{ quote $.Release.Name }}
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- end }}
