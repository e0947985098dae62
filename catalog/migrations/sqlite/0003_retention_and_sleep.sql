ALTER TABLE turns ADD COLUMN pinned INTEGER NOT NULL DEFAULT 0;
ALTER TABLE turns ADD COLUMN label TEXT;
-- Its checkpoint has been removed.
ALTER TABLE turns ADD COLUMN collected INTEGER NOT NULL DEFAULT 0;
CREATE UNIQUE INDEX turns_by_label ON turns (tenant, sandbox, label) WHERE label NOT NULL;

-- The turn that undoes the restore. A recovery has none.
ALTER TABLE rewinds ADD COLUMN undo INTEGER;

-- What each sleeping sandbox wakes from. It is no turn, and its parent is the head.
CREATE TABLE sleeps (
    tenant   TEXT NOT NULL,
    sandbox  TEXT NOT NULL,
    snapshot TEXT NOT NULL,
    image    TEXT,
    digest   TEXT NOT NULL, -- of the manifest
    manifest BLOB NOT NULL,
    changes  TEXT NOT NULL, -- JSON
    cost     TEXT NOT NULL, -- JSON
    PRIMARY KEY (tenant, sandbox),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
) STRICT;
CREATE INDEX sleeps_by_snapshot ON sleeps (snapshot);
CREATE INDEX sleeps_by_image ON sleeps (image);

CREATE VIEW named_parts AS
    SELECT tenant, sandbox, snapshot, image FROM checkpoints
    UNION ALL SELECT tenant, sandbox, snapshot, image FROM sleeps;
