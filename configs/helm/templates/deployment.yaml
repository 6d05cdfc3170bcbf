{{- $store := .Values.store }}
{{- if ne (empty $store.catalog) (empty $store.bucket) }}
{{- fail "store.catalog and store.bucket work only together; set both, or neither" }}
{{- end }}
{{- if and (not $store.catalog) (gt (int .Values.replicas) 1) }}
{{- fail "several replicas need a shared store; set store.catalog and store.bucket" }}
{{- end }}
{{- if regexMatch "://[^/@]*:[^/@]+@" $store.catalog }}
{{- fail "store.catalog has a password, which the pod's spec would show; put it into the Secret as PGPASSWORD" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    {{- if $store.catalog }}
    type: RollingUpdate
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
    {{- else }}
    # A local store's catalog is upgraded only while no other server has it open.
    type: Recreate
    {{- end }}
  selector:
    matchLabels:
      {{- include "selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "selector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      # A Service named vllm would set VLLM_PORT, which vLLM reads.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.seconds 20 }}
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: server
          image: {{ quote .Values.image }}
          command: [adapter-server, serve]
          args:
            - {{ quote .Values.model }}
            - {{ print "--host=" .Values.host | quote }}
            - --port={{ int .Values.port }}
            - --shutdown-timeout={{ int .Values.drain.seconds }}
            - --require-key
            {{- if .Values.publicMetrics }}
            - --public-metrics
            {{- end }}
            {{- if $store.catalog }}
            - {{ print "--catalog=" $store.catalog | quote }}
            - {{ print "--store=" $store.bucket | quote }}
            - {{ print "--cache-dir=" $store.path | quote }}
            {{- else }}
            - {{ print "--store=" $store.path | quote }}
            {{- end }}
            {{- if gt (int .Values.gpus) 1 }}
            - --tensor-parallel-size={{ int .Values.gpus }}
            {{- end }}
            {{- if .Values.transientLoads }}
            - --transient-loads
            {{- end }}
            {{- range .Values.args }}
            - {{ kindIs "string" . | ternary . (toJson .) | quote }}
            {{- end }}
          env:
            {{- $cache := .Values.modelCachePath }}
            {{- $env := dict "HF_HOME" $cache "VLLM_HTTP_TIMEOUT_KEEP_ALIVE" (int .Values.keepAliveSeconds) }}
            {{- $_ := set $env "VLLM_CACHE_ROOT" (print $cache "/vllm") }}
            {{- $_ := set $env "TRITON_CACHE_DIR" (print $cache "/triton") }}
            {{- $_ := set $env "FLASHINFER_WORKSPACE_BASE" (print $cache "/flashinfer") }}
            {{- range $name, $value := mergeOverwrite $env .Values.env }}
            - name: {{ quote $name }}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
            {{- end }}
          envFrom:
            - secretRef:
                name: {{ required "secret must name a Secret with the admin key" .Values.secret | quote }}
          ports:
            - {name: http, containerPort: {{ int .Values.port }}}
          {{- $resources := deepCopy .Values.resources }}
          {{- $memory := dig "limits" "memory" (dig "requests" "memory" "" $resources) $resources }}
          {{- $memory = required "set resources.requests.memory, which bounds the cache of LoRAs" $memory }}
          {{- $resources = merge $resources (dict "limits" (dict "memory" $memory)) }}
          {{- if int .Values.gpus }}
          {{- $resources = merge $resources (dict "limits" (dict .Values.gpuResource (int .Values.gpus))) }}
          {{- end }}
          resources: {{ toJson $resources }}
          # The port opens once the self-check has passed. /health fails only if the engine is dead.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: {{ div (add .Values.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: {{ int .Values.drain.delaySeconds }}}
          volumeMounts:
            - {name: store, mountPath: {{ quote $store.path }}}
            - {name: models, mountPath: {{ quote .Values.modelCachePath }}}
            - {name: shm, mountPath: /dev/shm}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: store
          {{- if $store.catalog }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ .Release.Name }}}
          {{- end }}
        - name: models
          {{- with .Values.modelCacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.sharedMemory }}}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
