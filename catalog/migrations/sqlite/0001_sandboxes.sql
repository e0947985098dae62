-- A released migration is never edited: a catalog that has had it never runs it again.

CREATE TABLE sandboxes (
    tenant          TEXT    NOT NULL,
    sandbox         TEXT    NOT NULL,
    name            TEXT    NOT NULL,
    spec            TEXT    NOT NULL, -- JSON
    created_unix_ms INTEGER NOT NULL,
    epoch           INTEGER NOT NULL,
    head            INTEGER NOT NULL,
    instance        TEXT    NOT NULL, -- of this epoch; its files outlive a crash
    running         INTEGER NOT NULL,
    last_turn       INTEGER NOT NULL,
    last_command    INTEGER NOT NULL,
    last_position   INTEGER NOT NULL,
    PRIMARY KEY (tenant, sandbox),
    UNIQUE (tenant, name)
) STRICT;

CREATE TABLE turns (
    tenant        TEXT    NOT NULL,
    sandbox       TEXT    NOT NULL,
    turn          INTEGER NOT NULL,
    epoch         INTEGER NOT NULL,
    agent         TEXT    NOT NULL,
    agent_state   TEXT,             -- the digest of what the agent gave
    ended_unix_ms INTEGER NOT NULL,
    outcome       TEXT    NOT NULL, -- JSON
    exposed_ms    REAL    NOT NULL DEFAULT 0,
    waived        INTEGER NOT NULL DEFAULT 0,
    left_behind   INTEGER NOT NULL,
    PRIMARY KEY (tenant, sandbox, turn),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
) STRICT;

CREATE TABLE checkpoints (
    tenant   TEXT    NOT NULL,
    sandbox  TEXT    NOT NULL,
    turn     INTEGER NOT NULL,
    snapshot TEXT    NOT NULL,
    image    TEXT,
    digest   TEXT    NOT NULL, -- of the manifest
    manifest BLOB    NOT NULL,
    changes  TEXT    NOT NULL, -- JSON
    PRIMARY KEY (tenant, sandbox, turn),
    FOREIGN KEY (tenant, sandbox, turn) REFERENCES turns ON DELETE CASCADE
) STRICT;
CREATE INDEX checkpoints_by_snapshot ON checkpoints (snapshot);
CREATE INDEX checkpoints_by_image ON checkpoints (image);

CREATE TABLE journal (
    tenant   TEXT    NOT NULL,
    sandbox  TEXT    NOT NULL,
    position INTEGER NOT NULL,
    unix_ms  INTEGER NOT NULL,
    epoch    INTEGER NOT NULL,
    entry    TEXT    NOT NULL, -- JSON
    PRIMARY KEY (tenant, sandbox, position),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
) STRICT;

-- The commands of the current epoch.
CREATE TABLE commands (
    tenant  TEXT    NOT NULL,
    sandbox TEXT    NOT NULL,
    command INTEGER NOT NULL,
    running INTEGER NOT NULL,
    result  TEXT, -- JSON; none if it is running or was lost
    PRIMARY KEY (tenant, sandbox, command),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
) STRICT;

-- What each request id was answered.
CREATE TABLE receipts (
    tenant      TEXT    NOT NULL,
    scope       TEXT    NOT NULL,
    request_id  TEXT    NOT NULL,
    fingerprint TEXT    NOT NULL,
    answer      TEXT    NOT NULL, -- JSON
    unix_ms     INTEGER NOT NULL,
    PRIMARY KEY (tenant, scope, request_id)
) STRICT;
