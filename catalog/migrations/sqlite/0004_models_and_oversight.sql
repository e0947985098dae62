-- The entries that a starting daemon reads back: evidence, budgets, escalations and the like.
ALTER TABLE journal ADD COLUMN lasting INTEGER NOT NULL DEFAULT 0;
CREATE INDEX lasting_entries ON journal (tenant, sandbox, position) WHERE lasting;

-- Each whole answer of a model.
CREATE TABLE replies (
    tenant    TEXT NOT NULL,
    sandbox   TEXT NOT NULL,
    call      TEXT NOT NULL,
    agent     TEXT NOT NULL,
    request   TEXT NOT NULL, -- its digest
    delivered INTEGER,       -- the journal's position then; none if it never was, or that was undone
    reply     BLOB NOT NULL,
    PRIMARY KEY (tenant, sandbox, call),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
) STRICT;
CREATE INDEX replies_by_delivery ON replies (tenant, sandbox, delivered, request);

CREATE TABLE messages (
    tenant  TEXT    NOT NULL,
    sandbox TEXT    NOT NULL,
    number  INTEGER NOT NULL,
    agent   TEXT    NOT NULL,
    place   TEXT    NOT NULL, -- the digest of the conversation up to it
    turn    INTEGER NOT NULL, -- the last that had ended
    role    TEXT    NOT NULL,
    text    TEXT    NOT NULL,
    PRIMARY KEY (tenant, sandbox, number),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
) STRICT;
CREATE INDEX messages_by_place ON messages (tenant, sandbox, place);
