-- What each effect gave: a runtime's result, or a guarded endpoint's response.
CREATE TABLE results (
    tenant  TEXT    NOT NULL,
    sandbox TEXT    NOT NULL,
    effect  INTEGER NOT NULL,
    result  BLOB    NOT NULL,
    PRIMARY KEY (tenant, sandbox, effect),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
) STRICT;

-- How much of its gateway's log is in the journal.
CREATE TABLE gateway_logs (
    tenant   TEXT    NOT NULL,
    sandbox  TEXT    NOT NULL,
    instance TEXT    NOT NULL,
    bytes    INTEGER NOT NULL,
    PRIMARY KEY (tenant, sandbox),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
) STRICT;
