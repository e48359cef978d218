# Generated from the Pipeline model by `make generate`.
group: tuplegrid.dev
scope: Namespaced
names:
  kind: Pipeline
  plural: pipelines
  singular: pipeline
  shortNames:
  - tgp
versions:
- name: v1alpha1
  served: true
  storage: true
  subresources:
    status: {}
  additionalPrinterColumns:
  - name: Ready
    type: string
    jsonPath: .status.conditions[?(@.type=="Ready")].status
  - name: Reason
    type: string
    jsonPath: .status.conditions[?(@.type=="Ready")].reason
  - name: Depth
    type: integer
    jsonPath: .status.depth
  - name: Replicas
    type: integer
    jsonPath: .status.replicas
  - name: Dead
    type: integer
    jsonPath: .status.dead
  - name: Age
    type: date
    jsonPath: .metadata.creationTimestamp
  schema:
    openAPIV3Schema:
      type: object
      description: Stages of plain functions, each run by a Deployment that follows its queue.
      required:
      - spec
      properties:
        metadata:
          type: object
          properties:
            name:
              type: string
              maxLength: 63
              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
        spec:
          type: object
          properties:
            stages:
              description: From 1 to 64 stages. Input goes to the first.
              type: array
              items:
                type: object
                properties:
                  name:
                    description: Up to 63 lower-case letters, digits and '-'; unique in the pipeline.
                    type: string
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  handler:
                    description: The function to call, as module:function.
                    type: string
                    maxLength: 256
                    pattern: ^[^\s:/]+:[^\s:]+$
                  chain:
                    description: In place of a handler, a list such as [mod:a, mod:b], which stream into each other.
                    type: array
                    items:
                      type: string
                      maxLength: 256
                      pattern: ^[^\s:/]+:[^\s:]+$
                    maxItems: 64
                    minItems: 1
                  pipeline:
                    type: object
                    properties:
                      name:
                        description: The other Pipeline's name. On Kubernetes, it is in the same namespace.
                        type: string
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      file:
                        description: 'Not on Kubernetes: its file, relative to this one. By default this file, or
                          else NAME.yaml.'
                        type: string
                        minLength: 1
                    required:
                    - name
                    description: 'In place of a handler, another Pipeline, such as {name: other}. `params` then
                      replaces its spec.params.'
                  command:
                    description: In place of a handler, a program and its arguments. It exchanges JSON lines on
                      stdin and stdout.
                    type: array
                    items:
                      type: string
                    minItems: 1
                  execute:
                    type: object
                    properties:
                      memory:
                        description: The most that one slot may allocate, such as 512Mi or 4Gi.
                        type: string
                        maxLength: 9
                        pattern: ^[1-9][0-9]*[MG]i$
                        default: 4Gi
                    description: In place of a handler, run whatever code executors and datasets submit. `timeout`
                      is then 1h by default.
                  take:
                    type: object
                    properties:
                      kind:
                        description: The kind of entry to take, such as Document. Its subtypes match too.
                        type: string
                        maxLength: 200
                        minLength: 1
                      from:
                        description: In place of a kind, the stages whose outputs to take, such as [read].
                        type: array
                        items:
                          type: string
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        maxItems: 64
                      where:
                        description: 'For each field a value, such as {status: new}, or tests: eq, ne, lt, le, gt,
                          ge, in, like.'
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    description: The entries to process. By default, what the stage before writes.
                    x-kubernetes-validations:
                    - rule: '(has(self.kind) ? 1 : 0) + (has(self.from) ? 1 : 0) <= 1'
                      message: take either a kind or from stages; remove one
                  write:
                    type: object
                    properties:
                      kind:
                        description: The kind of every output, such as Page.
                        type: string
                        maxLength: 200
                        minLength: 1
                      set:
                        description: 'Fields to set on every output, such as {status: done}.'
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      broadcast:
                        description: If true, each stage that takes from this one gets every output. Otherwise they
                          compete.
                        type: boolean
                        default: false
                    description: The kind and the fixed fields of the outputs.
                  params:
                    description: Any values, which the handler gets as context.params.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  concurrency:
                    description: Entries at once in one replica, from 1 to 1000.
                    type: integer
                    minimum: 1
                    maximum: 1000
                    default: 1
                  batch:
                    description: The handler takes a list of up to this many entries of one job, from 1 to 10000.
                    type: integer
                    minimum: 1
                    maximum: 10000
                  orderBy:
                    description: A field's name. Entries that share its value run one at a time, in the order written.
                    type: string
                    minLength: 1
                  stateBy:
                    description: As orderBy, and each value has a context.state, which commits with the entry.
                    type: string
                    minLength: 1
                  gather:
                    type: object
                    properties:
                      by:
                        description: A field's name. The handler is called once for each of its values.
                        type: string
                        minLength: 1
                      onDead:
                        description: 'If the job has dead letters upstream: fail, to become one too, or skip, to
                          go on without them.'
                        enum:
                        - fail
                        - skip
                        default: fail
                        type: string
                    description: 'Such as {} or {by: city}: once a job has nothing left upstream, the handler gets
                      all its entries.'
                  timeout:
                    description: Stop and fail a call after this long, such as 30s or 1h30m.
                    type: string
                    maxLength: 24
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                  retry:
                    type: object
                    properties:
                      attempts:
                        description: How often to try an entry, 1 or more. The defaults outlast a 2-minute outage.
                        type: integer
                        minimum: 1
                        default: 8
                      backoff:
                        description: The first delay, such as 500ms or 1m. It doubles, with jitter, up to 10 minutes.
                        type: string
                        maxLength: 24
                        pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                        default: 1s
                    description: What to do when the handler fails.
                  rateLimit:
                    description: The most entries to start over all replicas, such as 100/s, 30/m or 500/h.
                    type: string
                    maxLength: 16
                    pattern: ^[1-9][0-9]*/(s|m|h)$
                  watermarks:
                    type: object
                    properties:
                      high:
                        description: Writers pause when the queue holds this many entries, 1 or more.
                        type: integer
                        minimum: 1
                        default: 10000
                      low:
                        description: They resume when it is down to this many, from 0 up to high. By default, half
                          of high.
                        type: integer
                        minimum: 0
                    description: Replaces the pipeline's watermarks for this queue.
                    x-kubernetes-validations: &id001
                    - rule: '!has(self.low) || self.low <= self.high'
                      message: low is above high; lower it, or raise high
                  scale:
                    type: object
                    properties:
                      min:
                        description: The fewest replicas, from 0 up to max.
                        type: integer
                        minimum: 0
                        maximum: 10000
                        default: 0
                      max:
                        description: The most replicas, 1 or more.
                        type: integer
                        minimum: 1
                        maximum: 10000
                        default: 10
                      idle:
                        description: How long spare replicas stay, such as 60s or 5m.
                        type: string
                        maxLength: 24
                        pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                        default: 60s
                      external:
                        description: 'Kubernetes only: leave the Deployment''s replica count to an HPA or KEDA.
                          true or false.'
                        type: boolean
                        default: false
                    description: Bounds for the number of replicas.
                    x-kubernetes-validations:
                    - rule: self.min <= self.max
                      message: min is above max; raise max
                  image:
                    description: 'Kubernetes only: replaces the pipeline''s image.'
                    type: string
                    maxLength: 512
                    pattern: ^\S+$
                  env:
                    description: 'As in a container: a list of {name: NAME, value: text}.'
                    type: array
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      properties:
                        name:
                          type: string
                        value:
                          type: string
                  envFrom:
                    description: 'Kubernetes only: as in a container.'
                    type: array
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  resources:
                    description: 'Kubernetes only: as in a container.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  podTemplate:
                    description: 'Kubernetes only: merged over the pod''s template. The container is named worker.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - name
                x-kubernetes-validations:
                - rule: '(has(self.handler) ? 1 : 0) + (has(self.chain) ? 1 : 0) + (has(self.command) ? 1 : 0) +
                    (has(self.execute) ? 1 : 0) + (has(self.pipeline) ? 1 : 0) == 1'
                  message: a stage needs either a handler (module:function), a chain, a command, `execute` or a
                    pipeline
                - rule: '(has(self.gather) ? 1 : 0) + (has(self.orderBy) ? 1 : 0) + (has(self.stateBy) ? 1 : 0)
                    <= 1'
                  message: a stage has at most one of gather, orderBy, stateBy
                - rule: '(has(self.gather) ? 1 : 0) + (has(self.stateBy) ? 1 : 0) + (has(self.batch) ? 1 : 0) <=
                    1'
                  message: a stage has at most one of gather, stateBy, batch
                - rule: '(has(self.gather) ? 1 : 0) + (has(self.stateBy) ? 1 : 0) + (has(self.command) ? 1 : 0)
                    + (has(self.execute) ? 1 : 0) <= 1'
                  message: a stage has at most one of gather, stateBy, command, execute
                - rule: '!has(self.timeout) || self.timeout.matches(''[1-9]'')'
                  message: a timeout must be above zero; leave it out to have none
                - rule: '!has(self.take) || !has(self.take.kind) || !has(self.write) || (has(self.write.kind) ?
                    self.write.kind != self.take.kind : !has(self.take.where)) || (has(self.take.where) && !(has(self.write.set)
                    && dyn(self.write.set) == dyn(self.take.where)))'
                  message: the stage takes exactly what it writes, so it would never finish
              minItems: 1
              maxItems: 64
              x-kubernetes-list-type: map
              x-kubernetes-list-map-keys:
              - name
            space:
              description: Letters, digits, '-' and '_'; by default the pipeline's name. Pipelines in one space
                share its entries.
              type: string
              maxLength: 128
              pattern: ^[A-Za-z0-9][A-Za-z0-9_-]{0,127}$
            image:
              description: 'Kubernetes only: an image with tuplegrid and the handlers.'
              type: string
              maxLength: 512
              pattern: ^\S+$
            params:
              description: Values for every stage's context.params, unless the stage sets them.
              type: object
              x-kubernetes-preserve-unknown-fields: true
            paused:
              description: If true, workers finish what they have and stop. Entries wait.
              type: boolean
              default: false
            watermarks:
              type: object
              properties:
                high:
                  description: Writers pause when the queue holds this many entries, 1 or more.
                  type: integer
                  minimum: 1
                  default: 10000
                low:
                  description: They resume when it is down to this many, from 0 up to high. By default, half of
                    high.
                  type: integer
                  minimum: 0
              description: For every stage's queue, in entries waiting plus running.
              x-kubernetes-validations: *id001
          required:
          - stages
          x-kubernetes-validations:
          - rule: self.stages.all(s, !has(s.take) || !has(s.take.from) || s.take.from.all(name, name in self.stages.map(other,
              other.name)))
            message: take.from names a stage that is not in this pipeline
        status:
          type: object
          properties:
            observedGeneration:
              type: integer
              default: 0
            conditions:
              description: Ready; and Stalled, when it will not be without help.
              type: array
              items:
                type: object
                properties:
                  type:
                    type: string
                  status:
                    type: string
                  reason:
                    type: string
                  message:
                    type: string
                  lastTransitionTime:
                    type: string
                  observedGeneration:
                    type: integer
                required:
                - type
                - status
                - reason
                - message
                - lastTransitionTime
                - observedGeneration
            stages:
              type: array
              items:
                type: object
                properties:
                  name:
                    type: string
                  depth:
                    description: Entries waiting or running.
                    type: integer
                  replicas:
                    description: Replicas asked for.
                    type: integer
                  ready:
                    description: Replicas that have loaded the handler and reached the space.
                    type: integer
                  dead:
                    description: Dead letters.
                    type: integer
                  note:
                    description: What is wrong with the stage, or keeps it from growing.
                    type: string
                  proven:
                    description: The last revision of the stage's pods that was seen to work.
                    type: string
                required:
                - name
                - depth
                - replicas
                - ready
                - dead
                - note
                - proven
            depth:
              type: integer
              default: 0
            replicas:
              type: integer
              default: 0
            dead:
              type: integer
              default: 0
            stranded:
              description: Entries in the space that no stage takes any longer. They are kept.
              type: integer
              default: 0
