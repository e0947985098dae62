CREATE TABLE tokens (
    tenant TEXT NOT NULL,
    id     TEXT NOT NULL PRIMARY KEY,
    token  TEXT NOT NULL -- JSON, with a digest of its secret
) STRICT;
