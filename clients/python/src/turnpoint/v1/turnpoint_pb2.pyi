from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Runtime(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RUNTIME_UNSPECIFIED: _ClassVar[Runtime]
    RUNTIME_CONTAINER: _ClassVar[Runtime]
    RUNTIME_MICROVM: _ClassVar[Runtime]

class SandboxState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SANDBOX_STATE_UNSPECIFIED: _ClassVar[SandboxState]
    SANDBOX_STATE_CREATING: _ClassVar[SandboxState]
    SANDBOX_STATE_RUNNING: _ClassVar[SandboxState]
    SANDBOX_STATE_CRASHED: _ClassVar[SandboxState]
    SANDBOX_STATE_RECOVERING: _ClassVar[SandboxState]
    SANDBOX_STATE_ASLEEP: _ClassVar[SandboxState]
    SANDBOX_STATE_STRANDED: _ClassVar[SandboxState]

class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    VERDICT_UNSPECIFIED: _ClassVar[Verdict]
    VERDICT_NONE: _ClassVar[Verdict]
    VERDICT_FILESYSTEM: _ClassVar[Verdict]
    VERDICT_PROCESS: _ClassVar[Verdict]
    VERDICT_FULL: _ClassVar[Verdict]

class TurnState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TURN_STATE_UNSPECIFIED: _ClassVar[TurnState]
    TURN_STATE_PENDING: _ClassVar[TurnState]
    TURN_STATE_DURABLE: _ClassVar[TurnState]
    TURN_STATE_FAILED: _ClassVar[TurnState]

class PathChangeKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PATH_CHANGE_KIND_UNSPECIFIED: _ClassVar[PathChangeKind]
    PATH_CHANGE_KIND_ADDED: _ClassVar[PathChangeKind]
    PATH_CHANGE_KIND_MODIFIED: _ClassVar[PathChangeKind]
    PATH_CHANGE_KIND_REMOVED: _ClassVar[PathChangeKind]

class ProcessChangeKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PROCESS_CHANGE_KIND_UNSPECIFIED: _ClassVar[ProcessChangeKind]
    PROCESS_CHANGE_KIND_STARTED: _ClassVar[ProcessChangeKind]
    PROCESS_CHANGE_KIND_RAN: _ClassVar[ProcessChangeKind]
    PROCESS_CHANGE_KIND_REACHED: _ClassVar[ProcessChangeKind]
    PROCESS_CHANGE_KIND_ENDED: _ClassVar[ProcessChangeKind]

class Stream(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STREAM_UNSPECIFIED: _ClassVar[Stream]
    STREAM_STDOUT: _ClassVar[Stream]
    STREAM_STDERR: _ClassVar[Stream]

class Symptom(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SYMPTOM_UNSPECIFIED: _ClassVar[Symptom]
    SYMPTOM_HEARTBEAT: _ClassVar[Symptom]
    SYMPTOM_COMMAND: _ClassVar[Symptom]
    SYMPTOM_OUT_OF_MEMORY: _ClassVar[Symptom]
    SYMPTOM_TURNS: _ClassVar[Symptom]
    SYMPTOM_TOKENS: _ClassVar[Symptom]
    SYMPTOM_RETRIES: _ClassVar[Symptom]

class Remedy(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REMEDY_UNSPECIFIED: _ClassVar[Remedy]
    REMEDY_RETRY: _ClassVar[Remedy]
    REMEDY_RESTORE: _ClassVar[Remedy]
    REMEDY_GO_BACK: _ClassVar[Remedy]
    REMEDY_ESCALATE: _ClassVar[Remedy]

class Decision(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DECISION_UNSPECIFIED: _ClassVar[Decision]
    DECISION_DONE: _ClassVar[Decision]
    DECISION_NOT_DONE: _ClassVar[Decision]
    DECISION_SEND: _ClassVar[Decision]
    DECISION_SAME: _ClassVar[Decision]
    DECISION_REFUSE: _ClassVar[Decision]
    DECISION_RETRY: _ClassVar[Decision]
    DECISION_ACCEPT: _ClassVar[Decision]

class EffectRoute(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EFFECT_ROUTE_UNSPECIFIED: _ClassVar[EffectRoute]
    EFFECT_ROUTE_REPLAY: _ClassVar[EffectRoute]
    EFFECT_ROUTE_ACCEPT: _ClassVar[EffectRoute]
    EFFECT_ROUTE_COMPENSATE: _ClassVar[EffectRoute]

class EffectKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EFFECT_KIND_UNSPECIFIED: _ClassVar[EffectKind]
    EFFECT_KIND_READ: _ClassVar[EffectKind]
    EFFECT_KIND_IDEMPOTENT: _ClassVar[EffectKind]
    EFFECT_KIND_COMPENSABLE: _ClassVar[EffectKind]
    EFFECT_KIND_IRREVERSIBLE: _ClassVar[EffectKind]
    EFFECT_KIND_GUARDED: _ClassVar[EffectKind]

class Ruling(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RULING_UNSPECIFIED: _ClassVar[Ruling]
    RULING_GO_AHEAD: _ClassVar[Ruling]
    RULING_DONE: _ClassVar[Ruling]
    RULING_IN_DOUBT: _ClassVar[Ruling]
    RULING_HELD: _ClassVar[Ruling]

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTCOME_UNSPECIFIED: _ClassVar[Outcome]
    OUTCOME_DONE: _ClassVar[Outcome]
    OUTCOME_NOT_DONE: _ClassVar[Outcome]

class ReceiveStep(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RECEIVE_STEP_UNSPECIFIED: _ClassVar[ReceiveStep]
    RECEIVE_STEP_GIFT: _ClassVar[ReceiveStep]
    RECEIVE_STEP_LAPSE: _ClassVar[ReceiveStep]
RUNTIME_UNSPECIFIED: Runtime
RUNTIME_CONTAINER: Runtime
RUNTIME_MICROVM: Runtime
SANDBOX_STATE_UNSPECIFIED: SandboxState
SANDBOX_STATE_CREATING: SandboxState
SANDBOX_STATE_RUNNING: SandboxState
SANDBOX_STATE_CRASHED: SandboxState
SANDBOX_STATE_RECOVERING: SandboxState
SANDBOX_STATE_ASLEEP: SandboxState
SANDBOX_STATE_STRANDED: SandboxState
VERDICT_UNSPECIFIED: Verdict
VERDICT_NONE: Verdict
VERDICT_FILESYSTEM: Verdict
VERDICT_PROCESS: Verdict
VERDICT_FULL: Verdict
TURN_STATE_UNSPECIFIED: TurnState
TURN_STATE_PENDING: TurnState
TURN_STATE_DURABLE: TurnState
TURN_STATE_FAILED: TurnState
PATH_CHANGE_KIND_UNSPECIFIED: PathChangeKind
PATH_CHANGE_KIND_ADDED: PathChangeKind
PATH_CHANGE_KIND_MODIFIED: PathChangeKind
PATH_CHANGE_KIND_REMOVED: PathChangeKind
PROCESS_CHANGE_KIND_UNSPECIFIED: ProcessChangeKind
PROCESS_CHANGE_KIND_STARTED: ProcessChangeKind
PROCESS_CHANGE_KIND_RAN: ProcessChangeKind
PROCESS_CHANGE_KIND_REACHED: ProcessChangeKind
PROCESS_CHANGE_KIND_ENDED: ProcessChangeKind
STREAM_UNSPECIFIED: Stream
STREAM_STDOUT: Stream
STREAM_STDERR: Stream
SYMPTOM_UNSPECIFIED: Symptom
SYMPTOM_HEARTBEAT: Symptom
SYMPTOM_COMMAND: Symptom
SYMPTOM_OUT_OF_MEMORY: Symptom
SYMPTOM_TURNS: Symptom
SYMPTOM_TOKENS: Symptom
SYMPTOM_RETRIES: Symptom
REMEDY_UNSPECIFIED: Remedy
REMEDY_RETRY: Remedy
REMEDY_RESTORE: Remedy
REMEDY_GO_BACK: Remedy
REMEDY_ESCALATE: Remedy
DECISION_UNSPECIFIED: Decision
DECISION_DONE: Decision
DECISION_NOT_DONE: Decision
DECISION_SEND: Decision
DECISION_SAME: Decision
DECISION_REFUSE: Decision
DECISION_RETRY: Decision
DECISION_ACCEPT: Decision
EFFECT_ROUTE_UNSPECIFIED: EffectRoute
EFFECT_ROUTE_REPLAY: EffectRoute
EFFECT_ROUTE_ACCEPT: EffectRoute
EFFECT_ROUTE_COMPENSATE: EffectRoute
EFFECT_KIND_UNSPECIFIED: EffectKind
EFFECT_KIND_READ: EffectKind
EFFECT_KIND_IDEMPOTENT: EffectKind
EFFECT_KIND_COMPENSABLE: EffectKind
EFFECT_KIND_IRREVERSIBLE: EffectKind
EFFECT_KIND_GUARDED: EffectKind
RULING_UNSPECIFIED: Ruling
RULING_GO_AHEAD: Ruling
RULING_DONE: Ruling
RULING_IN_DOUBT: Ruling
RULING_HELD: Ruling
OUTCOME_UNSPECIFIED: Outcome
OUTCOME_DONE: Outcome
OUTCOME_NOT_DONE: Outcome
RECEIVE_STEP_UNSPECIFIED: ReceiveStep
RECEIVE_STEP_GIFT: ReceiveStep
RECEIVE_STEP_LAPSE: ReceiveStep

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("version", "pid", "sandboxes", "running", "hooks", "missing_hooks", "counters", "asleep", "drained", "standbys", "standby_bytes", "standbys_used", "standbys_due", "url", "host", "leased", "uploads")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    SANDBOXES_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    HOOKS_FIELD_NUMBER: _ClassVar[int]
    MISSING_HOOKS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    ASLEEP_FIELD_NUMBER: _ClassVar[int]
    DRAINED_FIELD_NUMBER: _ClassVar[int]
    STANDBYS_FIELD_NUMBER: _ClassVar[int]
    STANDBY_BYTES_FIELD_NUMBER: _ClassVar[int]
    STANDBYS_USED_FIELD_NUMBER: _ClassVar[int]
    STANDBYS_DUE_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    LEASED_FIELD_NUMBER: _ClassVar[int]
    UPLOADS_FIELD_NUMBER: _ClassVar[int]
    version: str
    pid: int
    sandboxes: int
    running: int
    hooks: _containers.RepeatedScalarFieldContainer[str]
    missing_hooks: _containers.RepeatedScalarFieldContainer[str]
    counters: Counters
    asleep: int
    drained: bool
    standbys: int
    standby_bytes: int
    standbys_used: int
    standbys_due: int
    url: str
    host: str
    leased: bool
    uploads: Uploads
    def __init__(self, version: _Optional[str] = ..., pid: _Optional[int] = ..., sandboxes: _Optional[int] = ..., running: _Optional[int] = ..., hooks: _Optional[_Iterable[str]] = ..., missing_hooks: _Optional[_Iterable[str]] = ..., counters: _Optional[_Union[Counters, _Mapping]] = ..., asleep: _Optional[int] = ..., drained: bool = ..., standbys: _Optional[int] = ..., standby_bytes: _Optional[int] = ..., standbys_used: _Optional[int] = ..., standbys_due: _Optional[int] = ..., url: _Optional[str] = ..., host: _Optional[str] = ..., leased: bool = ..., uploads: _Optional[_Union[Uploads, _Mapping]] = ...) -> None: ...

class Uploads(_message.Message):
    __slots__ = ("backlog", "lag_ms", "uploaded_bytes", "downloaded_bytes", "failure")
    BACKLOG_FIELD_NUMBER: _ClassVar[int]
    LAG_MS_FIELD_NUMBER: _ClassVar[int]
    UPLOADED_BYTES_FIELD_NUMBER: _ClassVar[int]
    DOWNLOADED_BYTES_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    backlog: int
    lag_ms: int
    uploaded_bytes: int
    downloaded_bytes: int
    failure: str
    def __init__(self, backlog: _Optional[int] = ..., lag_ms: _Optional[int] = ..., uploaded_bytes: _Optional[int] = ..., downloaded_bytes: _Optional[int] = ..., failure: _Optional[str] = ...) -> None: ...

class Counters(_message.Message):
    __slots__ = ("events_lost", "limits_reached", "missed_by_probes", "verdicts_audited", "verdicts_missed", "verdicts_needless", "restores_audited", "restores_inexact", "audits_failed")
    EVENTS_LOST_FIELD_NUMBER: _ClassVar[int]
    LIMITS_REACHED_FIELD_NUMBER: _ClassVar[int]
    MISSED_BY_PROBES_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_AUDITED_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_MISSED_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_NEEDLESS_FIELD_NUMBER: _ClassVar[int]
    RESTORES_AUDITED_FIELD_NUMBER: _ClassVar[int]
    RESTORES_INEXACT_FIELD_NUMBER: _ClassVar[int]
    AUDITS_FAILED_FIELD_NUMBER: _ClassVar[int]
    events_lost: int
    limits_reached: int
    missed_by_probes: int
    verdicts_audited: int
    verdicts_missed: int
    verdicts_needless: int
    restores_audited: int
    restores_inexact: int
    audits_failed: int
    def __init__(self, events_lost: _Optional[int] = ..., limits_reached: _Optional[int] = ..., missed_by_probes: _Optional[int] = ..., verdicts_audited: _Optional[int] = ..., verdicts_missed: _Optional[int] = ..., verdicts_needless: _Optional[int] = ..., restores_audited: _Optional[int] = ..., restores_inexact: _Optional[int] = ..., audits_failed: _Optional[int] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("cpus", "memory_bytes", "pids", "disk_bytes")
    CPUS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    PIDS_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    cpus: float
    memory_bytes: int
    pids: int
    disk_bytes: int
    def __init__(self, cpus: _Optional[float] = ..., memory_bytes: _Optional[int] = ..., pids: _Optional[int] = ..., disk_bytes: _Optional[int] = ...) -> None: ...

class Retention(_message.Message):
    __slots__ = ("max_checkpoints", "max_age_ms", "max_bytes")
    MAX_CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    MAX_AGE_MS_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    max_checkpoints: int
    max_age_ms: int
    max_bytes: int
    def __init__(self, max_checkpoints: _Optional[int] = ..., max_age_ms: _Optional[int] = ..., max_bytes: _Optional[int] = ...) -> None: ...

class Policy(_message.Message):
    __slots__ = ("manual_recovery", "accept_files_only", "gate_deadline_ms", "fail_open", "accept_inexact", "deny_fork_effects", "wait_for_remote")
    MANUAL_RECOVERY_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_FILES_ONLY_FIELD_NUMBER: _ClassVar[int]
    GATE_DEADLINE_MS_FIELD_NUMBER: _ClassVar[int]
    FAIL_OPEN_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_INEXACT_FIELD_NUMBER: _ClassVar[int]
    DENY_FORK_EFFECTS_FIELD_NUMBER: _ClassVar[int]
    WAIT_FOR_REMOTE_FIELD_NUMBER: _ClassVar[int]
    manual_recovery: bool
    accept_files_only: bool
    gate_deadline_ms: int
    fail_open: bool
    accept_inexact: bool
    deny_fork_effects: bool
    wait_for_remote: bool
    def __init__(self, manual_recovery: bool = ..., accept_files_only: bool = ..., gate_deadline_ms: _Optional[int] = ..., fail_open: bool = ..., accept_inexact: bool = ..., deny_fork_effects: bool = ..., wait_for_remote: bool = ...) -> None: ...

class Sandbox(_message.Message):
    __slots__ = ("name", "state", "epoch", "head", "limits", "created_unix_ms", "imported_files", "imported_bytes", "init_pid", "policy", "not_recovered", "ignored", "comparison", "image", "image_id", "fetched_bytes", "network", "mounts", "labels", "expires_unix_ms", "retention", "sleep_after_ms", "runtime", "authority", "watches", "escalation", "tokens", "effects_denied", "tenant", "berth", "host", "standby_host")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    CREATED_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    IMPORTED_FILES_FIELD_NUMBER: _ClassVar[int]
    IMPORTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    INIT_PID_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    NOT_RECOVERED_FIELD_NUMBER: _ClassVar[int]
    IGNORED_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    IMAGE_ID_FIELD_NUMBER: _ClassVar[int]
    FETCHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    MOUNTS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    SLEEP_AFTER_MS_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_FIELD_NUMBER: _ClassVar[int]
    AUTHORITY_FIELD_NUMBER: _ClassVar[int]
    WATCHES_FIELD_NUMBER: _ClassVar[int]
    ESCALATION_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EFFECTS_DENIED_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    BERTH_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    STANDBY_HOST_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: SandboxState
    epoch: int
    head: int
    limits: Limits
    created_unix_ms: int
    imported_files: int
    imported_bytes: int
    init_pid: int
    policy: Policy
    not_recovered: str
    ignored: _containers.RepeatedScalarFieldContainer[str]
    comparison: Comparison
    image: str
    image_id: str
    fetched_bytes: int
    network: Network
    mounts: _containers.RepeatedCompositeFieldContainer[Mount]
    labels: _containers.ScalarMap[str, str]
    expires_unix_ms: int
    retention: Retention
    sleep_after_ms: int
    runtime: Runtime
    authority: Authority
    watches: _containers.RepeatedCompositeFieldContainer[Watch]
    escalation: int
    tokens: int
    effects_denied: bool
    tenant: str
    berth: str
    host: str
    standby_host: str
    def __init__(self, name: _Optional[str] = ..., state: _Optional[_Union[SandboxState, str]] = ..., epoch: _Optional[int] = ..., head: _Optional[int] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., created_unix_ms: _Optional[int] = ..., imported_files: _Optional[int] = ..., imported_bytes: _Optional[int] = ..., init_pid: _Optional[int] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., not_recovered: _Optional[str] = ..., ignored: _Optional[_Iterable[str]] = ..., comparison: _Optional[_Union[Comparison, _Mapping]] = ..., image: _Optional[str] = ..., image_id: _Optional[str] = ..., fetched_bytes: _Optional[int] = ..., network: _Optional[_Union[Network, _Mapping]] = ..., mounts: _Optional[_Iterable[_Union[Mount, _Mapping]]] = ..., labels: _Optional[_Mapping[str, str]] = ..., expires_unix_ms: _Optional[int] = ..., retention: _Optional[_Union[Retention, _Mapping]] = ..., sleep_after_ms: _Optional[int] = ..., runtime: _Optional[_Union[Runtime, str]] = ..., authority: _Optional[_Union[Authority, _Mapping]] = ..., watches: _Optional[_Iterable[_Union[Watch, _Mapping]]] = ..., escalation: _Optional[int] = ..., tokens: _Optional[int] = ..., effects_denied: bool = ..., tenant: _Optional[str] = ..., berth: _Optional[str] = ..., host: _Optional[str] = ..., standby_host: _Optional[str] = ...) -> None: ...

class Network(_message.Message):
    __slots__ = ("outbound", "allow", "deny", "ports", "guard", "intercept")
    OUTBOUND_FIELD_NUMBER: _ClassVar[int]
    ALLOW_FIELD_NUMBER: _ClassVar[int]
    DENY_FIELD_NUMBER: _ClassVar[int]
    PORTS_FIELD_NUMBER: _ClassVar[int]
    GUARD_FIELD_NUMBER: _ClassVar[int]
    INTERCEPT_FIELD_NUMBER: _ClassVar[int]
    outbound: bool
    allow: _containers.RepeatedScalarFieldContainer[str]
    deny: _containers.RepeatedScalarFieldContainer[str]
    ports: _containers.RepeatedCompositeFieldContainer[Port]
    guard: _containers.RepeatedScalarFieldContainer[str]
    intercept: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, outbound: bool = ..., allow: _Optional[_Iterable[str]] = ..., deny: _Optional[_Iterable[str]] = ..., ports: _Optional[_Iterable[_Union[Port, _Mapping]]] = ..., guard: _Optional[_Iterable[str]] = ..., intercept: _Optional[_Iterable[str]] = ...) -> None: ...

class Port(_message.Message):
    __slots__ = ("port", "host_address", "host_port")
    PORT_FIELD_NUMBER: _ClassVar[int]
    HOST_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    HOST_PORT_FIELD_NUMBER: _ClassVar[int]
    port: int
    host_address: str
    host_port: int
    def __init__(self, port: _Optional[int] = ..., host_address: _Optional[str] = ..., host_port: _Optional[int] = ...) -> None: ...

class Copy(_message.Message):
    __slots__ = ("host", "path")
    HOST_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    host: str
    path: str
    def __init__(self, host: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class Mount(_message.Message):
    __slots__ = ("host", "path", "read_only")
    HOST_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    READ_ONLY_FIELD_NUMBER: _ClassVar[int]
    host: str
    path: str
    read_only: bool
    def __init__(self, host: _Optional[str] = ..., path: _Optional[str] = ..., read_only: bool = ...) -> None: ...

class CreateRequest(_message.Message):
    __slots__ = ("name", "rootfs", "limits", "request_id", "policy", "ignored", "image", "docker_config", "network", "copies", "mounts", "labels", "lifetime_ms", "record_input", "retention", "sleep_after_ms", "runtime", "authority", "watches", "berth", "standby_host")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROOTFS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    IGNORED_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    DOCKER_CONFIG_FIELD_NUMBER: _ClassVar[int]
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    MOUNTS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_MS_FIELD_NUMBER: _ClassVar[int]
    RECORD_INPUT_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    SLEEP_AFTER_MS_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_FIELD_NUMBER: _ClassVar[int]
    AUTHORITY_FIELD_NUMBER: _ClassVar[int]
    WATCHES_FIELD_NUMBER: _ClassVar[int]
    BERTH_FIELD_NUMBER: _ClassVar[int]
    STANDBY_HOST_FIELD_NUMBER: _ClassVar[int]
    name: str
    rootfs: str
    limits: Limits
    request_id: str
    policy: Policy
    ignored: _containers.RepeatedScalarFieldContainer[str]
    image: str
    docker_config: str
    network: Network
    copies: _containers.RepeatedCompositeFieldContainer[Copy]
    mounts: _containers.RepeatedCompositeFieldContainer[Mount]
    labels: _containers.ScalarMap[str, str]
    lifetime_ms: int
    record_input: bool
    retention: Retention
    sleep_after_ms: int
    runtime: Runtime
    authority: Authority
    watches: _containers.RepeatedCompositeFieldContainer[Watch]
    berth: str
    standby_host: str
    def __init__(self, name: _Optional[str] = ..., rootfs: _Optional[str] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., request_id: _Optional[str] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., ignored: _Optional[_Iterable[str]] = ..., image: _Optional[str] = ..., docker_config: _Optional[str] = ..., network: _Optional[_Union[Network, _Mapping]] = ..., copies: _Optional[_Iterable[_Union[Copy, _Mapping]]] = ..., mounts: _Optional[_Iterable[_Union[Mount, _Mapping]]] = ..., labels: _Optional[_Mapping[str, str]] = ..., lifetime_ms: _Optional[int] = ..., record_input: bool = ..., retention: _Optional[_Union[Retention, _Mapping]] = ..., sleep_after_ms: _Optional[int] = ..., runtime: _Optional[_Union[Runtime, str]] = ..., authority: _Optional[_Union[Authority, _Mapping]] = ..., watches: _Optional[_Iterable[_Union[Watch, _Mapping]]] = ..., berth: _Optional[str] = ..., standby_host: _Optional[str] = ...) -> None: ...

class ObserveRequest(_message.Message):
    __slots__ = ("sandbox", "cgroup", "pid", "container")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    CGROUP_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    CONTAINER_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    cgroup: str
    pid: int
    container: str
    def __init__(self, sandbox: _Optional[str] = ..., cgroup: _Optional[str] = ..., pid: _Optional[int] = ..., container: _Optional[str] = ...) -> None: ...

class GetSandboxRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    def __init__(self, sandbox: _Optional[str] = ...) -> None: ...

class ListSandboxesRequest(_message.Message):
    __slots__ = ("labels", "state", "all_tenants")
    LABELS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ALL_TENANTS_FIELD_NUMBER: _ClassVar[int]
    labels: _containers.RepeatedScalarFieldContainer[str]
    state: SandboxState
    all_tenants: bool
    def __init__(self, labels: _Optional[_Iterable[str]] = ..., state: _Optional[_Union[SandboxState, str]] = ..., all_tenants: bool = ...) -> None: ...

class ListSandboxesResponse(_message.Message):
    __slots__ = ("sandboxes",)
    SANDBOXES_FIELD_NUMBER: _ClassVar[int]
    sandboxes: _containers.RepeatedCompositeFieldContainer[Sandbox]
    def __init__(self, sandboxes: _Optional[_Iterable[_Union[Sandbox, _Mapping]]] = ...) -> None: ...

class KillRequest(_message.Message):
    __slots__ = ("sandbox", "request_id")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    request_id: str
    def __init__(self, sandbox: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class RestoreRequest(_message.Message):
    __slots__ = ("sandbox", "turn", "agent", "request_id", "files_only", "label", "undo", "effects")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    FILES_ONLY_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    UNDO_FIELD_NUMBER: _ClassVar[int]
    EFFECTS_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    turn: int
    agent: str
    request_id: str
    files_only: bool
    label: str
    undo: bool
    effects: EffectRoute
    def __init__(self, sandbox: _Optional[str] = ..., turn: _Optional[int] = ..., agent: _Optional[str] = ..., request_id: _Optional[str] = ..., files_only: bool = ..., label: _Optional[str] = ..., undo: bool = ..., effects: _Optional[_Union[EffectRoute, str]] = ...) -> None: ...

class AcknowledgeRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "dry_run", "request_id")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    dry_run: bool
    request_id: str
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., dry_run: bool = ..., request_id: _Optional[str] = ...) -> None: ...

class ReadAgentStateRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "turn")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    turn: int
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., turn: _Optional[int] = ...) -> None: ...

class ForkRequest(_message.Message):
    __slots__ = ("sandbox", "name", "turn", "agent", "request_id", "files_only", "label", "effects", "deny_effects")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    FILES_ONLY_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    EFFECTS_FIELD_NUMBER: _ClassVar[int]
    DENY_EFFECTS_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    name: str
    turn: int
    agent: str
    request_id: str
    files_only: bool
    label: str
    effects: EffectRoute
    deny_effects: bool
    def __init__(self, sandbox: _Optional[str] = ..., name: _Optional[str] = ..., turn: _Optional[int] = ..., agent: _Optional[str] = ..., request_id: _Optional[str] = ..., files_only: bool = ..., label: _Optional[str] = ..., effects: _Optional[_Union[EffectRoute, str]] = ..., deny_effects: bool = ...) -> None: ...

class RestoreResponse(_message.Message):
    __slots__ = ("sandbox", "turn", "agent_state", "left_behind", "already_restored", "lost", "more_lost", "resumed", "files_only", "agent_state_bytes", "not_undone", "more_not_undone", "layers", "stale", "effects", "sent")
    class StaleEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    AGENT_STATE_FIELD_NUMBER: _ClassVar[int]
    LEFT_BEHIND_FIELD_NUMBER: _ClassVar[int]
    ALREADY_RESTORED_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    MORE_LOST_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    FILES_ONLY_FIELD_NUMBER: _ClassVar[int]
    AGENT_STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    NOT_UNDONE_FIELD_NUMBER: _ClassVar[int]
    MORE_NOT_UNDONE_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    STALE_FIELD_NUMBER: _ClassVar[int]
    EFFECTS_FIELD_NUMBER: _ClassVar[int]
    SENT_FIELD_NUMBER: _ClassVar[int]
    sandbox: Sandbox
    turn: Turn
    agent_state: bytes
    left_behind: int
    already_restored: bool
    lost: _containers.RepeatedCompositeFieldContainer[LostCommand]
    more_lost: bool
    resumed: _containers.RepeatedScalarFieldContainer[int]
    files_only: bool
    agent_state_bytes: int
    not_undone: _containers.RepeatedCompositeFieldContainer[PathChange]
    more_not_undone: bool
    layers: Layers
    stale: _containers.ScalarMap[str, str]
    effects: _containers.RepeatedCompositeFieldContainer[Effect]
    sent: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, sandbox: _Optional[_Union[Sandbox, _Mapping]] = ..., turn: _Optional[_Union[Turn, _Mapping]] = ..., agent_state: _Optional[bytes] = ..., left_behind: _Optional[int] = ..., already_restored: bool = ..., lost: _Optional[_Iterable[_Union[LostCommand, _Mapping]]] = ..., more_lost: bool = ..., resumed: _Optional[_Iterable[int]] = ..., files_only: bool = ..., agent_state_bytes: _Optional[int] = ..., not_undone: _Optional[_Iterable[_Union[PathChange, _Mapping]]] = ..., more_not_undone: bool = ..., layers: _Optional[_Union[Layers, _Mapping]] = ..., stale: _Optional[_Mapping[str, str]] = ..., effects: _Optional[_Iterable[_Union[Effect, _Mapping]]] = ..., sent: _Optional[_Iterable[str]] = ...) -> None: ...

class LostCommand(_message.Message):
    __slots__ = ("command", "agent", "summary", "partly")
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    PARTLY_FIELD_NUMBER: _ClassVar[int]
    command: int
    agent: str
    summary: str
    partly: bool
    def __init__(self, command: _Optional[int] = ..., agent: _Optional[str] = ..., summary: _Optional[str] = ..., partly: bool = ...) -> None: ...

class RemoveRequest(_message.Message):
    __slots__ = ("sandbox", "request_id")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    request_id: str
    def __init__(self, sandbox: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class RemoveResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SleepRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    def __init__(self, sandbox: _Optional[str] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("cancel",)
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    cancel: bool
    def __init__(self, cancel: bool = ...) -> None: ...

class DrainResponse(_message.Message):
    __slots__ = ("sandboxes",)
    SANDBOXES_FIELD_NUMBER: _ClassVar[int]
    sandboxes: _containers.RepeatedCompositeFieldContainer[Drained]
    def __init__(self, sandboxes: _Optional[_Iterable[_Union[Drained, _Mapping]]] = ...) -> None: ...

class Drained(_message.Message):
    __slots__ = ("sandbox", "failure", "moved_to", "not_moved", "local_only")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    MOVED_TO_FIELD_NUMBER: _ClassVar[int]
    NOT_MOVED_FIELD_NUMBER: _ClassVar[int]
    LOCAL_ONLY_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    failure: str
    moved_to: str
    not_moved: str
    local_only: bool
    def __init__(self, sandbox: _Optional[str] = ..., failure: _Optional[str] = ..., moved_to: _Optional[str] = ..., not_moved: _Optional[str] = ..., local_only: bool = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("sandbox", "turn", "label", "remove")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    REMOVE_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    turn: int
    label: str
    remove: bool
    def __init__(self, sandbox: _Optional[str] = ..., turn: _Optional[int] = ..., label: _Optional[str] = ..., remove: bool = ...) -> None: ...

class CollectRequest(_message.Message):
    __slots__ = ("sandbox", "retention", "dry_run")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    retention: Retention
    dry_run: bool
    def __init__(self, sandbox: _Optional[str] = ..., retention: _Optional[_Union[Retention, _Mapping]] = ..., dry_run: bool = ...) -> None: ...

class CollectResponse(_message.Message):
    __slots__ = ("removed", "kept")
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    removed: _containers.RepeatedScalarFieldContainer[int]
    kept: int
    def __init__(self, removed: _Optional[_Iterable[int]] = ..., kept: _Optional[int] = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("turn", "state", "verdict", "rule", "reason", "parent", "epoch", "agent", "ended_unix_ms", "checkpoint_ms", "frozen_ms", "exposed_ms", "left_behind", "files_only", "file_bytes", "process_bytes", "oracle_ms", "oracle_frozen_ms", "queued_ms", "pinned", "label", "collected", "remote", "lost")
    TURN_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    ENDED_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_MS_FIELD_NUMBER: _ClassVar[int]
    FROZEN_MS_FIELD_NUMBER: _ClassVar[int]
    EXPOSED_MS_FIELD_NUMBER: _ClassVar[int]
    LEFT_BEHIND_FIELD_NUMBER: _ClassVar[int]
    FILES_ONLY_FIELD_NUMBER: _ClassVar[int]
    FILE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROCESS_BYTES_FIELD_NUMBER: _ClassVar[int]
    ORACLE_MS_FIELD_NUMBER: _ClassVar[int]
    ORACLE_FROZEN_MS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_MS_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    COLLECTED_FIELD_NUMBER: _ClassVar[int]
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    turn: int
    state: TurnState
    verdict: Verdict
    rule: str
    reason: str
    parent: int
    epoch: int
    agent: str
    ended_unix_ms: int
    checkpoint_ms: float
    frozen_ms: float
    exposed_ms: float
    left_behind: bool
    files_only: bool
    file_bytes: int
    process_bytes: int
    oracle_ms: float
    oracle_frozen_ms: float
    queued_ms: float
    pinned: bool
    label: str
    collected: bool
    remote: bool
    lost: bool
    def __init__(self, turn: _Optional[int] = ..., state: _Optional[_Union[TurnState, str]] = ..., verdict: _Optional[_Union[Verdict, str]] = ..., rule: _Optional[str] = ..., reason: _Optional[str] = ..., parent: _Optional[int] = ..., epoch: _Optional[int] = ..., agent: _Optional[str] = ..., ended_unix_ms: _Optional[int] = ..., checkpoint_ms: _Optional[float] = ..., frozen_ms: _Optional[float] = ..., exposed_ms: _Optional[float] = ..., left_behind: bool = ..., files_only: bool = ..., file_bytes: _Optional[int] = ..., process_bytes: _Optional[int] = ..., oracle_ms: _Optional[float] = ..., oracle_frozen_ms: _Optional[float] = ..., queued_ms: _Optional[float] = ..., pinned: bool = ..., label: _Optional[str] = ..., collected: bool = ..., remote: bool = ..., lost: bool = ...) -> None: ...

class EndTurnRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "agent_state", "request_id", "save", "fingerprint", "glance", "layers", "dropped")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    AGENT_STATE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    GLANCE_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    agent_state: bytes
    request_id: str
    save: Verdict
    fingerprint: bool
    glance: bool
    layers: Layers
    dropped: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., agent_state: _Optional[bytes] = ..., request_id: _Optional[str] = ..., save: _Optional[_Union[Verdict, str]] = ..., fingerprint: bool = ..., glance: bool = ..., layers: _Optional[_Union[Layers, _Mapping]] = ..., dropped: _Optional[_Iterable[str]] = ...) -> None: ...

class BeginTurnRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "waive")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    WAIVE_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    waive: bool
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., waive: bool = ...) -> None: ...

class BeginTurnResponse(_message.Message):
    __slots__ = ("last", "held", "exposed_ms")
    LAST_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    EXPOSED_MS_FIELD_NUMBER: _ClassVar[int]
    last: Turn
    held: bool
    exposed_ms: float
    def __init__(self, last: _Optional[_Union[Turn, _Mapping]] = ..., held: bool = ..., exposed_ms: _Optional[float] = ...) -> None: ...

class GetTurnRequest(_message.Message):
    __slots__ = ("sandbox", "turn", "wait", "patient", "remote")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    PATIENT_FIELD_NUMBER: _ClassVar[int]
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    turn: int
    wait: bool
    patient: bool
    remote: bool
    def __init__(self, sandbox: _Optional[str] = ..., turn: _Optional[int] = ..., wait: bool = ..., patient: bool = ..., remote: bool = ...) -> None: ...

class ListTurnsRequest(_message.Message):
    __slots__ = ("sandbox", "include_left_behind")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_LEFT_BEHIND_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    include_left_behind: bool
    def __init__(self, sandbox: _Optional[str] = ..., include_left_behind: bool = ...) -> None: ...

class ListTurnsResponse(_message.Message):
    __slots__ = ("turns",)
    TURNS_FIELD_NUMBER: _ClassVar[int]
    turns: _containers.RepeatedCompositeFieldContainer[Turn]
    def __init__(self, turns: _Optional[_Iterable[_Union[Turn, _Mapping]]] = ...) -> None: ...

class DiffRequest(_message.Message):
    __slots__ = ("sandbox", "turn")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    turn: int
    def __init__(self, sandbox: _Optional[str] = ..., turn: _Optional[int] = ...) -> None: ...

class PathChange(_message.Message):
    __slots__ = ("kind", "path", "raw_path")
    KIND_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    RAW_PATH_FIELD_NUMBER: _ClassVar[int]
    kind: PathChangeKind
    path: str
    raw_path: bytes
    def __init__(self, kind: _Optional[_Union[PathChangeKind, str]] = ..., path: _Optional[str] = ..., raw_path: _Optional[bytes] = ...) -> None: ...

class ProcessChange(_message.Message):
    __slots__ = ("kind", "pid", "name")
    KIND_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    kind: ProcessChangeKind
    pid: int
    name: str
    def __init__(self, kind: _Optional[_Union[ProcessChangeKind, str]] = ..., pid: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class DiffResponse(_message.Message):
    __slots__ = ("turn", "paths", "paths_omitted", "processes", "missed_by_probes", "audit")
    TURN_FIELD_NUMBER: _ClassVar[int]
    PATHS_FIELD_NUMBER: _ClassVar[int]
    PATHS_OMITTED_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    MISSED_BY_PROBES_FIELD_NUMBER: _ClassVar[int]
    AUDIT_FIELD_NUMBER: _ClassVar[int]
    turn: Turn
    paths: _containers.RepeatedCompositeFieldContainer[PathChange]
    paths_omitted: int
    processes: _containers.RepeatedCompositeFieldContainer[ProcessChange]
    missed_by_probes: int
    audit: Audit
    def __init__(self, turn: _Optional[_Union[Turn, _Mapping]] = ..., paths: _Optional[_Iterable[_Union[PathChange, _Mapping]]] = ..., paths_omitted: _Optional[int] = ..., processes: _Optional[_Iterable[_Union[ProcessChange, _Mapping]]] = ..., missed_by_probes: _Optional[int] = ..., audit: _Optional[_Union[Audit, _Mapping]] = ...) -> None: ...

class PreviewRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    def __init__(self, sandbox: _Optional[str] = ...) -> None: ...

class PreviewResponse(_message.Message):
    __slots__ = ("verdict", "reason", "paths", "paths_omitted", "processes")
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    PATHS_FIELD_NUMBER: _ClassVar[int]
    PATHS_OMITTED_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    verdict: Verdict
    reason: str
    paths: _containers.RepeatedCompositeFieldContainer[PathChange]
    paths_omitted: int
    processes: _containers.RepeatedCompositeFieldContainer[ProcessChange]
    def __init__(self, verdict: _Optional[_Union[Verdict, str]] = ..., reason: _Optional[str] = ..., paths: _Optional[_Iterable[_Union[PathChange, _Mapping]]] = ..., paths_omitted: _Optional[int] = ..., processes: _Optional[_Iterable[_Union[ProcessChange, _Mapping]]] = ...) -> None: ...

class Audit(_message.Message):
    __slots__ = ("given", "needed", "missed", "needless", "differences")
    GIVEN_FIELD_NUMBER: _ClassVar[int]
    NEEDED_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    NEEDLESS_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCES_FIELD_NUMBER: _ClassVar[int]
    given: Verdict
    needed: Verdict
    missed: bool
    needless: bool
    differences: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, given: _Optional[_Union[Verdict, str]] = ..., needed: _Optional[_Union[Verdict, str]] = ..., missed: bool = ..., needless: bool = ..., differences: _Optional[_Iterable[str]] = ...) -> None: ...

class Comparison(_message.Message):
    __slots__ = ("facts", "unchecked", "differing", "differences", "oracle_ms")
    FACTS_FIELD_NUMBER: _ClassVar[int]
    UNCHECKED_FIELD_NUMBER: _ClassVar[int]
    DIFFERING_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCES_FIELD_NUMBER: _ClassVar[int]
    ORACLE_MS_FIELD_NUMBER: _ClassVar[int]
    facts: int
    unchecked: int
    differing: int
    differences: _containers.RepeatedScalarFieldContainer[str]
    oracle_ms: float
    def __init__(self, facts: _Optional[int] = ..., unchecked: _Optional[int] = ..., differing: _Optional[int] = ..., differences: _Optional[_Iterable[str]] = ..., oracle_ms: _Optional[float] = ...) -> None: ...

class CheckRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    def __init__(self, sandbox: _Optional[str] = ...) -> None: ...

class CheckResponse(_message.Message):
    __slots__ = ("checkpoints", "damage", "damaged", "newest_sound_turn")
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_FIELD_NUMBER: _ClassVar[int]
    NEWEST_SOUND_TURN_FIELD_NUMBER: _ClassVar[int]
    checkpoints: int
    damage: _containers.RepeatedCompositeFieldContainer[Damage]
    damaged: int
    newest_sound_turn: int
    def __init__(self, checkpoints: _Optional[int] = ..., damage: _Optional[_Iterable[_Union[Damage, _Mapping]]] = ..., damaged: _Optional[int] = ..., newest_sound_turn: _Optional[int] = ...) -> None: ...

class Damage(_message.Message):
    __slots__ = ("turn", "reason")
    TURN_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    turn: int
    reason: str
    def __init__(self, turn: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class VerifyRequest(_message.Message):
    __slots__ = ("sandbox", "turn", "running")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    turn: int
    running: bool
    def __init__(self, sandbox: _Optional[str] = ..., turn: _Optional[int] = ..., running: bool = ...) -> None: ...

class VerifyResponse(_message.Message):
    __slots__ = ("verdict", "reason", "files_only", "comparison")
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    FILES_ONLY_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    verdict: Verdict
    reason: str
    files_only: bool
    comparison: Comparison
    def __init__(self, verdict: _Optional[_Union[Verdict, str]] = ..., reason: _Optional[str] = ..., files_only: bool = ..., comparison: _Optional[_Union[Comparison, _Mapping]] = ...) -> None: ...

class ReadJournalRequest(_message.Message):
    __slots__ = ("sandbox", "after")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    after: int
    def __init__(self, sandbox: _Optional[str] = ..., after: _Optional[int] = ...) -> None: ...

class JournalEntry(_message.Message):
    __slots__ = ("position", "unix_ms", "epoch", "kind", "detail_json")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DETAIL_JSON_FIELD_NUMBER: _ClassVar[int]
    position: int
    unix_ms: int
    epoch: int
    kind: str
    detail_json: str
    def __init__(self, position: _Optional[int] = ..., unix_ms: _Optional[int] = ..., epoch: _Optional[int] = ..., kind: _Optional[str] = ..., detail_json: _Optional[str] = ...) -> None: ...

class ReadJournalResponse(_message.Message):
    __slots__ = ("entries",)
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[JournalEntry]
    def __init__(self, entries: _Optional[_Iterable[_Union[JournalEntry, _Mapping]]] = ...) -> None: ...

class TerminalSize(_message.Message):
    __slots__ = ("rows", "columns")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    columns: int
    def __init__(self, rows: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...

class ExecRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "argv", "raw_argv", "directory", "environment", "user", "timeout_ms", "session", "background", "terminal", "open_input", "request_id", "restartable", "secrets", "is_agent")
    class EnvironmentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SecretsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    ARGV_FIELD_NUMBER: _ClassVar[int]
    RAW_ARGV_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    TERMINAL_FIELD_NUMBER: _ClassVar[int]
    OPEN_INPUT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RESTARTABLE_FIELD_NUMBER: _ClassVar[int]
    SECRETS_FIELD_NUMBER: _ClassVar[int]
    IS_AGENT_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    argv: _containers.RepeatedScalarFieldContainer[str]
    raw_argv: _containers.RepeatedScalarFieldContainer[bytes]
    directory: str
    environment: _containers.ScalarMap[str, str]
    user: str
    timeout_ms: int
    session: str
    background: bool
    terminal: TerminalSize
    open_input: bool
    request_id: str
    restartable: bool
    secrets: _containers.ScalarMap[str, str]
    is_agent: bool
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., argv: _Optional[_Iterable[str]] = ..., raw_argv: _Optional[_Iterable[bytes]] = ..., directory: _Optional[str] = ..., environment: _Optional[_Mapping[str, str]] = ..., user: _Optional[str] = ..., timeout_ms: _Optional[int] = ..., session: _Optional[str] = ..., background: bool = ..., terminal: _Optional[_Union[TerminalSize, _Mapping]] = ..., open_input: bool = ..., request_id: _Optional[str] = ..., restartable: bool = ..., secrets: _Optional[_Mapping[str, str]] = ..., is_agent: bool = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("stream", "offset", "data")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    stream: Stream
    offset: int
    data: bytes
    def __init__(self, stream: _Optional[_Union[Stream, str]] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Exit(_message.Message):
    __slots__ = ("code", "signal", "timed_out")
    CODE_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    TIMED_OUT_FIELD_NUMBER: _ClassVar[int]
    code: int
    signal: int
    timed_out: bool
    def __init__(self, code: _Optional[int] = ..., signal: _Optional[int] = ..., timed_out: bool = ...) -> None: ...

class Started(_message.Message):
    __slots__ = ("command",)
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    command: int
    def __init__(self, command: _Optional[int] = ...) -> None: ...

class CommandEvent(_message.Message):
    __slots__ = ("started", "output", "exit")
    STARTED_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    EXIT_FIELD_NUMBER: _ClassVar[int]
    started: Started
    output: Output
    exit: Exit
    def __init__(self, started: _Optional[_Union[Started, _Mapping]] = ..., output: _Optional[_Union[Output, _Mapping]] = ..., exit: _Optional[_Union[Exit, _Mapping]] = ...) -> None: ...

class AttachRequest(_message.Message):
    __slots__ = ("sandbox", "command", "offset", "follow")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    command: int
    offset: int
    follow: bool
    def __init__(self, sandbox: _Optional[str] = ..., command: _Optional[int] = ..., offset: _Optional[int] = ..., follow: bool = ...) -> None: ...

class WriteInputRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "command", "data", "close", "request_id")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    command: int
    data: bytes
    close: bool
    request_id: str
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., command: _Optional[int] = ..., data: _Optional[bytes] = ..., close: bool = ..., request_id: _Optional[str] = ...) -> None: ...

class WriteInputResponse(_message.Message):
    __slots__ = ("accepted",)
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    accepted: bool
    def __init__(self, accepted: bool = ...) -> None: ...

class SignalRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "command", "signal", "request_id")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    command: int
    signal: int
    request_id: str
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., command: _Optional[int] = ..., signal: _Optional[int] = ..., request_id: _Optional[str] = ...) -> None: ...

class SignalResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResizeRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "command", "size")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    command: int
    size: TerminalSize
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., command: _Optional[int] = ..., size: _Optional[_Union[TerminalSize, _Mapping]] = ...) -> None: ...

class ResizeResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListJobsRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    def __init__(self, sandbox: _Optional[str] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("command", "summary", "background", "terminal", "exit", "output_bytes", "restartable", "is_agent", "restored_bytes")
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    TERMINAL_FIELD_NUMBER: _ClassVar[int]
    EXIT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESTARTABLE_FIELD_NUMBER: _ClassVar[int]
    IS_AGENT_FIELD_NUMBER: _ClassVar[int]
    RESTORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    command: int
    summary: str
    background: bool
    terminal: bool
    exit: Exit
    output_bytes: int
    restartable: bool
    is_agent: bool
    restored_bytes: int
    def __init__(self, command: _Optional[int] = ..., summary: _Optional[str] = ..., background: bool = ..., terminal: bool = ..., exit: _Optional[_Union[Exit, _Mapping]] = ..., output_bytes: _Optional[int] = ..., restartable: bool = ..., is_agent: bool = ..., restored_bytes: _Optional[int] = ...) -> None: ...

class ListJobsResponse(_message.Message):
    __slots__ = ("jobs",)
    JOBS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[Job]
    def __init__(self, jobs: _Optional[_Iterable[_Union[Job, _Mapping]]] = ...) -> None: ...

class ListNetworkFailuresRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    def __init__(self, sandbox: _Optional[str] = ...) -> None: ...

class NetworkFailure(_message.Message):
    __slots__ = ("unix_ms", "target", "why")
    UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    WHY_FIELD_NUMBER: _ClassVar[int]
    unix_ms: int
    target: str
    why: str
    def __init__(self, unix_ms: _Optional[int] = ..., target: _Optional[str] = ..., why: _Optional[str] = ...) -> None: ...

class ListNetworkFailuresResponse(_message.Message):
    __slots__ = ("failures",)
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    failures: _containers.RepeatedCompositeFieldContainer[NetworkFailure]
    def __init__(self, failures: _Optional[_Iterable[_Union[NetworkFailure, _Mapping]]] = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "path", "mode", "request_id", "data", "last", "archive")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    ARCHIVE_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    path: str
    mode: int
    request_id: str
    data: bytes
    last: bool
    archive: bool
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., path: _Optional[str] = ..., mode: _Optional[int] = ..., request_id: _Optional[str] = ..., data: _Optional[bytes] = ..., last: bool = ..., archive: bool = ...) -> None: ...

class UploadResponse(_message.Message):
    __slots__ = ("size_bytes", "command")
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    size_bytes: int
    command: int
    def __init__(self, size_bytes: _Optional[int] = ..., command: _Optional[int] = ...) -> None: ...

class DownloadRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "path", "archive")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    ARCHIVE_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    path: str
    archive: bool
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., path: _Optional[str] = ..., archive: bool = ...) -> None: ...

class DownloadResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class Layers(_message.Message):
    __slots__ = ("blobs", "references")
    class BlobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Blob
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Blob, _Mapping]] = ...) -> None: ...
    class ReferencesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    BLOBS_FIELD_NUMBER: _ClassVar[int]
    REFERENCES_FIELD_NUMBER: _ClassVar[int]
    blobs: _containers.MessageMap[str, Blob]
    references: _containers.ScalarMap[str, str]
    def __init__(self, blobs: _Optional[_Mapping[str, Blob]] = ..., references: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Blob(_message.Message):
    __slots__ = ("schema", "data")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    schema: int
    data: bytes
    def __init__(self, schema: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Authority(_message.Message):
    __slots__ = ("required", "validations", "validation_timeout_ms", "max_back")
    class ValidationsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REQUIRED_FIELD_NUMBER: _ClassVar[int]
    VALIDATIONS_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    MAX_BACK_FIELD_NUMBER: _ClassVar[int]
    required: _containers.RepeatedScalarFieldContainer[str]
    validations: _containers.ScalarMap[str, str]
    validation_timeout_ms: int
    max_back: int
    def __init__(self, required: _Optional[_Iterable[str]] = ..., validations: _Optional[_Mapping[str, str]] = ..., validation_timeout_ms: _Optional[int] = ..., max_back: _Optional[int] = ...) -> None: ...

class Watch(_message.Message):
    __slots__ = ("symptom", "limit", "remedy")
    SYMPTOM_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    symptom: Symptom
    limit: int
    remedy: Remedy
    def __init__(self, symptom: _Optional[_Union[Symptom, str]] = ..., limit: _Optional[int] = ..., remedy: _Optional[_Union[Remedy, str]] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetProxyRequest(_message.Message):
    __slots__ = ("sandbox", "agent")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ...) -> None: ...

class GetProxyResponse(_message.Message):
    __slots__ = ("variables",)
    class VariablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    variables: _containers.ScalarMap[str, str]
    def __init__(self, variables: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ReadMessagesRequest(_message.Message):
    __slots__ = ("sandbox", "after", "search")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    SEARCH_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    after: int
    search: str
    def __init__(self, sandbox: _Optional[str] = ..., after: _Optional[int] = ..., search: _Optional[str] = ...) -> None: ...

class LoggedMessage(_message.Message):
    __slots__ = ("role", "text", "number", "agent", "turn")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    role: str
    text: str
    number: int
    agent: str
    turn: int
    def __init__(self, role: _Optional[str] = ..., text: _Optional[str] = ..., number: _Optional[int] = ..., agent: _Optional[str] = ..., turn: _Optional[int] = ...) -> None: ...

class ReadMessagesResponse(_message.Message):
    __slots__ = ("messages", "notes")
    class NotesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    messages: _containers.RepeatedCompositeFieldContainer[LoggedMessage]
    notes: _containers.ScalarMap[str, str]
    def __init__(self, messages: _Optional[_Iterable[_Union[LoggedMessage, _Mapping]]] = ..., notes: _Optional[_Mapping[str, str]] = ...) -> None: ...

class LogMessagesRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "messages")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    messages: _containers.RepeatedCompositeFieldContainer[LoggedMessage]
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., messages: _Optional[_Iterable[_Union[LoggedMessage, _Mapping]]] = ...) -> None: ...

class PinNoteRequest(_message.Message):
    __slots__ = ("sandbox", "name", "text")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    name: str
    text: str
    def __init__(self, sandbox: _Optional[str] = ..., name: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class SetReferencesRequest(_message.Message):
    __slots__ = ("sandbox", "references")
    class ReferencesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    REFERENCES_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    references: _containers.ScalarMap[str, str]
    def __init__(self, sandbox: _Optional[str] = ..., references: _Optional[_Mapping[str, str]] = ...) -> None: ...

class GiveEvidenceRequest(_message.Message):
    __slots__ = ("sandbox", "turn", "kind", "failed", "files", "references", "lifetime_ms", "note")
    class ReferencesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    REFERENCES_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_MS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    turn: int
    kind: str
    failed: bool
    files: bool
    references: _containers.ScalarMap[str, str]
    lifetime_ms: int
    note: str
    def __init__(self, sandbox: _Optional[str] = ..., turn: _Optional[int] = ..., kind: _Optional[str] = ..., failed: bool = ..., files: bool = ..., references: _Optional[_Mapping[str, str]] = ..., lifetime_ms: _Optional[int] = ..., note: _Optional[str] = ...) -> None: ...

class Evidence(_message.Message):
    __slots__ = ("id", "turn", "kind", "files", "references", "expires_unix_ms", "note", "standing", "about_head")
    class ReferencesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    REFERENCES_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    ABOUT_HEAD_FIELD_NUMBER: _ClassVar[int]
    id: int
    turn: int
    kind: str
    files: bool
    references: _containers.ScalarMap[str, str]
    expires_unix_ms: int
    note: str
    standing: str
    about_head: bool
    def __init__(self, id: _Optional[int] = ..., turn: _Optional[int] = ..., kind: _Optional[str] = ..., files: bool = ..., references: _Optional[_Mapping[str, str]] = ..., expires_unix_ms: _Optional[int] = ..., note: _Optional[str] = ..., standing: _Optional[str] = ..., about_head: bool = ...) -> None: ...

class RevokeEvidenceRequest(_message.Message):
    __slots__ = ("sandbox", "id")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    id: int
    def __init__(self, sandbox: _Optional[str] = ..., id: _Optional[int] = ...) -> None: ...

class ListEvidenceRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    def __init__(self, sandbox: _Optional[str] = ...) -> None: ...

class ListEvidenceResponse(_message.Message):
    __slots__ = ("evidence",)
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    evidence: _containers.RepeatedCompositeFieldContainer[Evidence]
    def __init__(self, evidence: _Optional[_Iterable[_Union[Evidence, _Mapping]]] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "last")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    last: bool
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., last: bool = ...) -> None: ...

class TakeOverRequest(_message.Message):
    __slots__ = ("sandbox", "agent")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ...) -> None: ...

class TakeOverResponse(_message.Message):
    __slots__ = ("agent",)
    AGENT_FIELD_NUMBER: _ClassVar[int]
    agent: str
    def __init__(self, agent: _Optional[str] = ...) -> None: ...

class Escalation(_message.Message):
    __slots__ = ("sandbox", "id", "unix_ms", "why", "head", "findings", "resolution", "choices", "effects")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    WHY_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    RESOLUTION_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    EFFECTS_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    id: int
    unix_ms: int
    why: str
    head: int
    findings: _containers.RepeatedScalarFieldContainer[str]
    resolution: str
    choices: _containers.RepeatedScalarFieldContainer[Decision]
    effects: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sandbox: _Optional[str] = ..., id: _Optional[int] = ..., unix_ms: _Optional[int] = ..., why: _Optional[str] = ..., head: _Optional[int] = ..., findings: _Optional[_Iterable[str]] = ..., resolution: _Optional[str] = ..., choices: _Optional[_Iterable[_Union[Decision, str]]] = ..., effects: _Optional[_Iterable[int]] = ...) -> None: ...

class ListEscalationsRequest(_message.Message):
    __slots__ = ("sandbox", "include_resolved")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_RESOLVED_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    include_resolved: bool
    def __init__(self, sandbox: _Optional[str] = ..., include_resolved: bool = ...) -> None: ...

class ListEscalationsResponse(_message.Message):
    __slots__ = ("escalations",)
    ESCALATIONS_FIELD_NUMBER: _ClassVar[int]
    escalations: _containers.RepeatedCompositeFieldContainer[Escalation]
    def __init__(self, escalations: _Optional[_Iterable[_Union[Escalation, _Mapping]]] = ...) -> None: ...

class ResolveRequest(_message.Message):
    __slots__ = ("sandbox", "id", "turn", "files_only", "note", "decision", "result", "effect")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    FILES_ONLY_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    DECISION_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    EFFECT_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    id: int
    turn: int
    files_only: bool
    note: str
    decision: Decision
    result: bytes
    effect: int
    def __init__(self, sandbox: _Optional[str] = ..., id: _Optional[int] = ..., turn: _Optional[int] = ..., files_only: bool = ..., note: _Optional[str] = ..., decision: _Optional[_Union[Decision, str]] = ..., result: _Optional[bytes] = ..., effect: _Optional[int] = ...) -> None: ...

class Compensation(_message.Message):
    __slots__ = ("script", "attempts", "backoff_ms", "timeout_ms")
    SCRIPT_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    BACKOFF_MS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    script: str
    attempts: int
    backoff_ms: int
    timeout_ms: int
    def __init__(self, script: _Optional[str] = ..., attempts: _Optional[int] = ..., backoff_ms: _Optional[int] = ..., timeout_ms: _Optional[int] = ...) -> None: ...

class DeclareRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "key", "arguments", "kind", "group", "compensation", "approval", "request_id")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    COMPENSATION_FIELD_NUMBER: _ClassVar[int]
    APPROVAL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    key: str
    arguments: str
    kind: EffectKind
    group: str
    compensation: Compensation
    approval: str
    request_id: str
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., key: _Optional[str] = ..., arguments: _Optional[str] = ..., kind: _Optional[_Union[EffectKind, str]] = ..., group: _Optional[str] = ..., compensation: _Optional[_Union[Compensation, _Mapping]] = ..., approval: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class DeclareResponse(_message.Message):
    __slots__ = ("ruling", "effect", "epoch", "result", "escalation")
    RULING_FIELD_NUMBER: _ClassVar[int]
    EFFECT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ESCALATION_FIELD_NUMBER: _ClassVar[int]
    ruling: Ruling
    effect: int
    epoch: int
    result: bytes
    escalation: int
    def __init__(self, ruling: _Optional[_Union[Ruling, str]] = ..., effect: _Optional[int] = ..., epoch: _Optional[int] = ..., result: _Optional[bytes] = ..., escalation: _Optional[int] = ...) -> None: ...

class FinishRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "effect", "epoch", "outcome", "result")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    EFFECT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    effect: int
    epoch: int
    outcome: Outcome
    result: bytes
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., effect: _Optional[int] = ..., epoch: _Optional[int] = ..., outcome: _Optional[_Union[Outcome, str]] = ..., result: _Optional[bytes] = ...) -> None: ...

class Effect(_message.Message):
    __slots__ = ("id", "kind", "group", "key", "arguments", "agent", "unix_ms", "state", "owed", "accepted", "compensable")
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    OWED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    COMPENSABLE_FIELD_NUMBER: _ClassVar[int]
    id: int
    kind: EffectKind
    group: str
    key: str
    arguments: str
    agent: str
    unix_ms: int
    state: str
    owed: bool
    accepted: bool
    compensable: bool
    def __init__(self, id: _Optional[int] = ..., kind: _Optional[_Union[EffectKind, str]] = ..., group: _Optional[str] = ..., key: _Optional[str] = ..., arguments: _Optional[str] = ..., agent: _Optional[str] = ..., unix_ms: _Optional[int] = ..., state: _Optional[str] = ..., owed: bool = ..., accepted: bool = ..., compensable: bool = ...) -> None: ...

class GetEffectRequest(_message.Message):
    __slots__ = ("sandbox", "effect")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    EFFECT_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    effect: int
    def __init__(self, sandbox: _Optional[str] = ..., effect: _Optional[int] = ...) -> None: ...

class GetEffectResponse(_message.Message):
    __slots__ = ("effect", "result")
    EFFECT_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    effect: Effect
    result: bytes
    def __init__(self, effect: _Optional[_Union[Effect, _Mapping]] = ..., result: _Optional[bytes] = ...) -> None: ...

class ListEffectsRequest(_message.Message):
    __slots__ = ("sandbox", "after")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    after: int
    def __init__(self, sandbox: _Optional[str] = ..., after: _Optional[int] = ...) -> None: ...

class ListEffectsResponse(_message.Message):
    __slots__ = ("effects",)
    EFFECTS_FIELD_NUMBER: _ClassVar[int]
    effects: _containers.RepeatedCompositeFieldContainer[Effect]
    def __init__(self, effects: _Optional[_Iterable[_Union[Effect, _Mapping]]] = ...) -> None: ...

class EffectsRequest(_message.Message):
    __slots__ = ("sandbox", "agent", "effects")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    EFFECTS_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    agent: str
    effects: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sandbox: _Optional[str] = ..., agent: _Optional[str] = ..., effects: _Optional[_Iterable[int]] = ...) -> None: ...

class CompensateResponse(_message.Message):
    __slots__ = ("escalation",)
    ESCALATION_FIELD_NUMBER: _ClassVar[int]
    escalation: int
    def __init__(self, escalation: _Optional[int] = ...) -> None: ...

class ApproveRequest(_message.Message):
    __slots__ = ("sandbox", "group", "arguments", "lifetime_ms", "note")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_MS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    group: str
    arguments: str
    lifetime_ms: int
    note: str
    def __init__(self, sandbox: _Optional[str] = ..., group: _Optional[str] = ..., arguments: _Optional[str] = ..., lifetime_ms: _Optional[int] = ..., note: _Optional[str] = ...) -> None: ...

class Approval(_message.Message):
    __slots__ = ("id", "group", "arguments", "expires_unix_ms", "note", "spent_on")
    ID_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    SPENT_ON_FIELD_NUMBER: _ClassVar[int]
    id: str
    group: str
    arguments: str
    expires_unix_ms: int
    note: str
    spent_on: int
    def __init__(self, id: _Optional[str] = ..., group: _Optional[str] = ..., arguments: _Optional[str] = ..., expires_unix_ms: _Optional[int] = ..., note: _Optional[str] = ..., spent_on: _Optional[int] = ...) -> None: ...

class ListApprovalsRequest(_message.Message):
    __slots__ = ("sandbox",)
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    def __init__(self, sandbox: _Optional[str] = ...) -> None: ...

class ListApprovalsResponse(_message.Message):
    __slots__ = ("approvals",)
    APPROVALS_FIELD_NUMBER: _ClassVar[int]
    approvals: _containers.RepeatedCompositeFieldContainer[Approval]
    def __init__(self, approvals: _Optional[_Iterable[_Union[Approval, _Mapping]]] = ...) -> None: ...

class Quota(_message.Message):
    __slots__ = ("sandboxes", "each")
    SANDBOXES_FIELD_NUMBER: _ClassVar[int]
    EACH_FIELD_NUMBER: _ClassVar[int]
    sandboxes: int
    each: Limits
    def __init__(self, sandboxes: _Optional[int] = ..., each: _Optional[_Union[Limits, _Mapping]] = ...) -> None: ...

class CreateTokenRequest(_message.Message):
    __slots__ = ("sandbox", "metrics", "quota", "lifetime_ms", "note")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_MS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    metrics: bool
    quota: Quota
    lifetime_ms: int
    note: str
    def __init__(self, sandbox: _Optional[str] = ..., metrics: bool = ..., quota: _Optional[_Union[Quota, _Mapping]] = ..., lifetime_ms: _Optional[int] = ..., note: _Optional[str] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "tenant", "sandbox", "metrics", "quota", "expires_unix_ms", "note")
    ID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    id: str
    tenant: str
    sandbox: str
    metrics: bool
    quota: Quota
    expires_unix_ms: int
    note: str
    def __init__(self, id: _Optional[str] = ..., tenant: _Optional[str] = ..., sandbox: _Optional[str] = ..., metrics: bool = ..., quota: _Optional[_Union[Quota, _Mapping]] = ..., expires_unix_ms: _Optional[int] = ..., note: _Optional[str] = ...) -> None: ...

class CreateTokenResponse(_message.Message):
    __slots__ = ("token", "secret")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    token: Token
    secret: str
    def __init__(self, token: _Optional[_Union[Token, _Mapping]] = ..., secret: _Optional[str] = ...) -> None: ...

class ListTokensRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListTokensResponse(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedCompositeFieldContainer[Token]
    def __init__(self, tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ...) -> None: ...

class RevokeTokenRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class ListHostsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Host(_message.Message):
    __slots__ = ("name", "url", "lease_left_ms", "drained", "sandboxes", "processor", "features", "kernel", "criu", "firecracker", "filesystem")
    NAME_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    LEASE_LEFT_MS_FIELD_NUMBER: _ClassVar[int]
    DRAINED_FIELD_NUMBER: _ClassVar[int]
    SANDBOXES_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    CRIU_FIELD_NUMBER: _ClassVar[int]
    FIRECRACKER_FIELD_NUMBER: _ClassVar[int]
    FILESYSTEM_FIELD_NUMBER: _ClassVar[int]
    name: str
    url: str
    lease_left_ms: int
    drained: bool
    sandboxes: int
    processor: str
    features: _containers.RepeatedScalarFieldContainer[str]
    kernel: str
    criu: str
    firecracker: str
    filesystem: str
    def __init__(self, name: _Optional[str] = ..., url: _Optional[str] = ..., lease_left_ms: _Optional[int] = ..., drained: bool = ..., sandboxes: _Optional[int] = ..., processor: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ..., kernel: _Optional[str] = ..., criu: _Optional[str] = ..., firecracker: _Optional[str] = ..., filesystem: _Optional[str] = ...) -> None: ...

class ListHostsResponse(_message.Message):
    __slots__ = ("hosts",)
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    hosts: _containers.RepeatedCompositeFieldContainer[Host]
    def __init__(self, hosts: _Optional[_Iterable[_Union[Host, _Mapping]]] = ...) -> None: ...

class MigrateRequest(_message.Message):
    __slots__ = ("sandbox", "to", "for_container")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    FOR_CONTAINER_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    to: str
    for_container: bool
    def __init__(self, sandbox: _Optional[str] = ..., to: _Optional[str] = ..., for_container: bool = ...) -> None: ...

class ReceiveRequest(_message.Message):
    __slots__ = ("sandbox", "step", "wake")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WAKE_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    step: ReceiveStep
    wake: bool
    def __init__(self, sandbox: _Optional[str] = ..., step: _Optional[_Union[ReceiveStep, str]] = ..., wake: bool = ...) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("sandbox", "turn", "label", "files_only")
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    FILES_ONLY_FIELD_NUMBER: _ClassVar[int]
    sandbox: str
    turn: int
    label: str
    files_only: bool
    def __init__(self, sandbox: _Optional[str] = ..., turn: _Optional[int] = ..., label: _Optional[str] = ..., files_only: bool = ...) -> None: ...

class ImportRequest(_message.Message):
    __slots__ = ("name", "agent", "files_only", "connected", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    FILES_ONLY_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    agent: str
    files_only: bool
    connected: bool
    data: bytes
    def __init__(self, name: _Optional[str] = ..., agent: _Optional[str] = ..., files_only: bool = ..., connected: bool = ..., data: _Optional[bytes] = ...) -> None: ...
