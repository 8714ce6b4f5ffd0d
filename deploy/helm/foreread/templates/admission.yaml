{{- if .Values.admission.enabled }}
# The plugin is never told as whom a pod runs, so the API server checks that.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: foreread
spec:
  failurePolicy: Fail
  matchConstraints:
    # No other update can change a pod's ids.
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
  matchConditions:
    - name: has-a-foreread-volume
      expression: object.spec.?volumes.orValue([]).exists(v, has(v.csi) && v.csi.driver == 'foreread')
  variables:
    - name: pod
      expression: dyn(object.spec).?securityContext.orValue({})
    - name: containers
      expression: >-
        (dyn(object.spec).containers + dyn(object.spec).?initContainers.orValue([])
        + dyn(object.spec).?ephemeralContainers.orValue([])).map(c, c.?securityContext.orValue({}))
    # An id that is left to the image may be root's.
    - name: users
      expression: variables.containers.map(c, c.?runAsUser.orValue(variables.pod.?runAsUser.orValue(0)))
    - name: groups
      expression: >-
        variables.containers.map(c, c.?runAsGroup.orValue(variables.pod.?runAsGroup.orValue(0)))
        + variables.pod.?supplementalGroups.orValue([]) + (has(variables.pod.fsGroup) ? [variables.pod.fsGroup] : [])
  validations:
    - expression: "!(0 in variables.users) && !(0 in variables.groups)"
      message: a pod with a foreread volume must set runAsUser and runAsGroup, and use no id of 0
    - expression: >-
        variables.containers.all(c, !c.?privileged.orValue(false) && !c.?allowPrivilegeEscalation.orValue(true)
        && 'ALL' in c.?capabilities.?drop.orValue([])
        && c.?capabilities.?add.orValue([]).all(name, name in ['IPC_LOCK', 'NET_BIND_SERVICE', 'SYS_NICE']))
      message: >-
        each container of a pod with a foreread volume must set allowPrivilegeEscalation to false, drop ALL
        capabilities, and add none but IPC_LOCK, NET_BIND_SERVICE and SYS_NICE
    {{- with .Values.admission.ids }}
    - expression: >-
        [{{ toJson . }}].all(ids, request.namespace in ids
        && variables.users.all(id, id in ids[request.namespace].users)
        && variables.groups.all(id, id in ids[request.namespace].groups))
      message: this namespace may not use foreread volumes with these ids; see the chart's admission.ids
    {{- end }}
    {{- if .Values.admission.strictGroups }}
    - expression: variables.pod.?supplementalGroupsPolicy.orValue('') == 'Strict'
      message: a pod with a foreread volume must set supplementalGroupsPolicy to Strict
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: foreread
spec:
  policyName: foreread
  validationActions: [Deny]
{{- end }}
