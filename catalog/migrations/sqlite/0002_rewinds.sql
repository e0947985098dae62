-- Every restore: its own place in the journal, and that of the cut which it went back to.
CREATE TABLE rewinds (
    tenant      TEXT    NOT NULL,
    sandbox     TEXT    NOT NULL,
    position    INTEGER NOT NULL,
    cut         INTEGER NOT NULL,
    turn        INTEGER NOT NULL,
    files_only  INTEGER NOT NULL,
    left_behind INTEGER,
    resumed     TEXT    NOT NULL, -- JSON
    PRIMARY KEY (tenant, sandbox, position),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
) STRICT;

-- Every agent that has called. It knows of the rewinds up to the journal position `told`.
CREATE TABLE agents (
    tenant  TEXT    NOT NULL,
    sandbox TEXT    NOT NULL,
    agent   TEXT    NOT NULL,
    told    INTEGER NOT NULL,
    PRIMARY KEY (tenant, sandbox, agent),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
) STRICT;
