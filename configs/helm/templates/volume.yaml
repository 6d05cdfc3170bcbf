{{- if not .Values.store.catalog }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.store.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.store.size }}}
{{- end }}
