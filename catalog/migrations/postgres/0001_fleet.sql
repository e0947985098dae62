-- A released migration is never edited: a catalog that has had it never runs it again.
--
-- The first tables are those of ../sqlite, with their columns in the same order, and are explained there.
-- All text is compared by its bytes.

CREATE TABLE sandboxes (
    tenant          TEXT COLLATE "C" NOT NULL,
    sandbox         TEXT COLLATE "C" NOT NULL,
    name            TEXT COLLATE "C" NOT NULL,
    spec            TEXT    NOT NULL,
    created_unix_ms BIGINT  NOT NULL,
    epoch           BIGINT  NOT NULL,
    head            BIGINT  NOT NULL,
    instance        TEXT    NOT NULL,
    running         BOOLEAN NOT NULL,
    last_turn       BIGINT  NOT NULL,
    last_command    BIGINT  NOT NULL,
    last_position   BIGINT  NOT NULL,
    host            TEXT COLLATE "C" NOT NULL,
    tenure          BIGINT  NOT NULL,
    standby_host    TEXT COLLATE "C", -- from its spec
    PRIMARY KEY (tenant, sandbox),
    UNIQUE (tenant, name)
) WITH (fillfactor = 50);
CREATE INDEX sandboxes_by_host ON sandboxes (host);
CREATE INDEX sandboxes_by_standby ON sandboxes (standby_host) WHERE standby_host IS NOT NULL;

CREATE TABLE turns (
    tenant        TEXT COLLATE "C" NOT NULL,
    sandbox       TEXT COLLATE "C" NOT NULL,
    turn          BIGINT  NOT NULL,
    epoch         BIGINT  NOT NULL,
    agent         TEXT    NOT NULL,
    agent_state   TEXT,
    ended_unix_ms BIGINT  NOT NULL,
    outcome       TEXT    NOT NULL,
    exposed_ms    FLOAT8  NOT NULL DEFAULT 0,
    waived        BOOLEAN NOT NULL DEFAULT FALSE,
    left_behind   BOOLEAN NOT NULL,
    pinned        BOOLEAN NOT NULL DEFAULT FALSE,
    label         TEXT COLLATE "C",
    collected     BOOLEAN NOT NULL DEFAULT FALSE,
    remote        BOOLEAN NOT NULL DEFAULT FALSE,
    lost          BOOLEAN NOT NULL DEFAULT FALSE,
    PRIMARY KEY (tenant, sandbox, turn),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
) WITH (fillfactor = 70);
CREATE UNIQUE INDEX turns_by_label ON turns (tenant, sandbox, label) WHERE label IS NOT NULL;

CREATE TABLE checkpoints (
    tenant   TEXT COLLATE "C" NOT NULL,
    sandbox  TEXT COLLATE "C" NOT NULL,
    turn     BIGINT NOT NULL,
    snapshot TEXT COLLATE "C" NOT NULL,
    image    TEXT COLLATE "C",
    digest   TEXT   NOT NULL,
    manifest BYTEA  NOT NULL,
    changes  TEXT   NOT NULL,
    PRIMARY KEY (tenant, sandbox, turn),
    FOREIGN KEY (tenant, sandbox, turn) REFERENCES turns ON DELETE CASCADE
);
CREATE INDEX checkpoints_by_snapshot ON checkpoints (snapshot);
CREATE INDEX checkpoints_by_image ON checkpoints (image) WHERE image IS NOT NULL;

CREATE TABLE journal (
    tenant   TEXT COLLATE "C" NOT NULL,
    sandbox  TEXT COLLATE "C" NOT NULL,
    position BIGINT  NOT NULL,
    unix_ms  BIGINT  NOT NULL,
    epoch    BIGINT  NOT NULL,
    entry    TEXT    NOT NULL,
    lasting  BOOLEAN NOT NULL,
    -- The host whose connection wrote it, so that the fence can be audited.
    writer   TEXT    NOT NULL DEFAULT current_setting('turnpoint.host'),
    PRIMARY KEY (tenant, sandbox, position),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
);
CREATE INDEX lasting_entries ON journal (tenant, sandbox, position) WHERE lasting;

CREATE TABLE commands (
    tenant  TEXT COLLATE "C" NOT NULL,
    sandbox TEXT COLLATE "C" NOT NULL,
    command BIGINT  NOT NULL,
    running BOOLEAN NOT NULL,
    result  TEXT,
    PRIMARY KEY (tenant, sandbox, command),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
);

CREATE TABLE receipts (
    tenant      TEXT COLLATE "C" NOT NULL,
    scope       TEXT COLLATE "C" NOT NULL,
    request_id  TEXT COLLATE "C" NOT NULL,
    fingerprint TEXT   NOT NULL,
    answer      TEXT   NOT NULL,
    unix_ms     BIGINT NOT NULL,
    PRIMARY KEY (tenant, scope, request_id)
);

CREATE TABLE rewinds (
    tenant      TEXT COLLATE "C" NOT NULL,
    sandbox     TEXT COLLATE "C" NOT NULL,
    position    BIGINT  NOT NULL,
    cut         BIGINT  NOT NULL,
    turn        BIGINT  NOT NULL,
    files_only  BOOLEAN NOT NULL,
    left_behind BIGINT,
    resumed     TEXT    NOT NULL,
    undo        BIGINT,
    PRIMARY KEY (tenant, sandbox, position),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
);

CREATE TABLE agents (
    tenant  TEXT COLLATE "C" NOT NULL,
    sandbox TEXT COLLATE "C" NOT NULL,
    agent   TEXT COLLATE "C" NOT NULL,
    told    BIGINT NOT NULL,
    PRIMARY KEY (tenant, sandbox, agent),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
);

CREATE TABLE sleeps (
    tenant   TEXT COLLATE "C" NOT NULL,
    sandbox  TEXT COLLATE "C" NOT NULL,
    snapshot TEXT COLLATE "C" NOT NULL,
    image    TEXT COLLATE "C",
    digest   TEXT    NOT NULL,
    manifest BYTEA   NOT NULL,
    changes  TEXT    NOT NULL,
    cost     TEXT    NOT NULL,
    remote   BOOLEAN NOT NULL DEFAULT FALSE,
    PRIMARY KEY (tenant, sandbox),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
);
CREATE INDEX sleeps_by_snapshot ON sleeps (snapshot);
CREATE INDEX sleeps_by_image ON sleeps (image);

CREATE VIEW named_parts AS
    SELECT tenant, sandbox, snapshot, image FROM checkpoints
    UNION ALL SELECT tenant, sandbox, snapshot, image FROM sleeps;

CREATE TABLE replies (
    tenant    TEXT COLLATE "C" NOT NULL,
    sandbox   TEXT COLLATE "C" NOT NULL,
    call      TEXT COLLATE "C" NOT NULL,
    agent     TEXT  NOT NULL,
    request   TEXT COLLATE "C" NOT NULL,
    delivered BIGINT,
    reply     BYTEA NOT NULL,
    rowid     BIGINT GENERATED ALWAYS AS IDENTITY,
    PRIMARY KEY (tenant, sandbox, call),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
);
CREATE INDEX replies_by_delivery ON replies (tenant, sandbox, delivered, request);

CREATE TABLE messages (
    tenant  TEXT COLLATE "C" NOT NULL,
    sandbox TEXT COLLATE "C" NOT NULL,
    number  BIGINT NOT NULL,
    agent   TEXT   NOT NULL,
    place   TEXT COLLATE "C" NOT NULL,
    turn    BIGINT NOT NULL,
    role    TEXT   NOT NULL,
    text    TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (tenant, sandbox, number),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
);
CREATE INDEX messages_by_place ON messages (tenant, sandbox, place);

CREATE FUNCTION instr(TEXT, TEXT) RETURNS INTEGER LANGUAGE sql IMMUTABLE AS 'SELECT strpos($1, $2)';

CREATE TABLE results (
    tenant  TEXT COLLATE "C" NOT NULL,
    sandbox TEXT COLLATE "C" NOT NULL,
    effect  BIGINT NOT NULL,
    result  BYTEA  NOT NULL,
    PRIMARY KEY (tenant, sandbox, effect),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
);

CREATE TABLE gateway_logs (
    tenant   TEXT COLLATE "C" NOT NULL,
    sandbox  TEXT COLLATE "C" NOT NULL,
    instance TEXT   NOT NULL,
    bytes    BIGINT NOT NULL,
    PRIMARY KEY (tenant, sandbox),
    FOREIGN KEY (tenant, sandbox) REFERENCES sandboxes ON DELETE CASCADE
);

CREATE TABLE tokens (
    tenant TEXT NOT NULL,
    id     TEXT COLLATE "C" NOT NULL PRIMARY KEY,
    token  TEXT NOT NULL
);

-- The rest is the fleet's own.

CREATE TABLE settings (
    name  TEXT COLLATE "C" NOT NULL PRIMARY KEY,
    value TEXT NOT NULL
);

-- Each host keeps the tokens in memory, and reads them again when this changes.
INSERT INTO settings VALUES ('tokens', '0');
CREATE FUNCTION count_token_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    UPDATE settings SET value = (value::BIGINT + 1)::TEXT WHERE name = 'tokens';
    RETURN NULL;
END $$;
CREATE TRIGGER counted AFTER INSERT OR DELETE ON tokens EXECUTE FUNCTION count_token_change();

CREATE TABLE hosts (
    host    TEXT COLLATE "C" NOT NULL PRIMARY KEY,
    name    TEXT COLLATE "C" NOT NULL,
    secret  TEXT        NOT NULL, -- new with each daemon; other hosts call it with this
    url     TEXT        NOT NULL,
    traits  TEXT        NOT NULL, -- JSON
    drained BOOLEAN     NOT NULL,
    since   TIMESTAMPTZ NOT NULL, -- it has held its lease from then on
    renewed TIMESTAMPTZ NOT NULL,
    expires TIMESTAMPTZ NOT NULL,
    keys    TEXT        NOT NULL  -- the names of its keys for the store, with spaces between
) WITH (fillfactor = 30);

-- Each transaction leaves a mark in its connection's row. After a commit whose answer was lost, that
-- says whether it happened.
CREATE TABLE marks (
    host TEXT COLLATE "C" NOT NULL,
    slot BIGINT NOT NULL,
    mark BIGINT NOT NULL,
    PRIMARY KEY (host, slot)
) WITH (fillfactor = 10);

-- Parts on a host's disk whose sandbox has left it.
CREATE TABLE leftovers (
    host     TEXT COLLATE "C" NOT NULL REFERENCES hosts ON DELETE CASCADE,
    snapshot TEXT NOT NULL,
    image    TEXT
);
CREATE INDEX leftovers_by_host ON leftovers (host);

-- What the remote store has. The foreign keys to this table are what makes collection safe: a part that
-- is held or needed cannot go, and one that has gone cannot be held.
CREATE TABLE parts (
    tenant TEXT COLLATE "C" NOT NULL,
    part   TEXT COLLATE "C" NOT NULL,
    path   TEXT NOT NULL,
    record TEXT NOT NULL, -- JSON
    PRIMARY KEY (tenant, part)
);
CREATE INDEX bases ON parts (part) WHERE part LIKE 'base/%';

CREATE TABLE needs (
    tenant TEXT COLLATE "C" NOT NULL,
    needer TEXT COLLATE "C" NOT NULL,
    part   TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (tenant, needer, part),
    FOREIGN KEY (tenant, needer) REFERENCES parts ON DELETE CASCADE,
    FOREIGN KEY (tenant, part) REFERENCES parts
);
CREATE INDEX needs_by_part ON needs (tenant, part);

-- Either a checkpoint holds the part, or a sleep does.
CREATE TABLE holds (
    tenant  TEXT COLLATE "C" NOT NULL,
    sandbox TEXT COLLATE "C",
    turn    BIGINT,
    sleeper TEXT COLLATE "C",
    part    TEXT COLLATE "C" NOT NULL,
    FOREIGN KEY (tenant, sandbox, turn) REFERENCES checkpoints ON DELETE CASCADE,
    FOREIGN KEY (tenant, sleeper) REFERENCES sleeps ON DELETE CASCADE,
    FOREIGN KEY (tenant, part) REFERENCES parts
);
CREATE INDEX holds_by_turn ON holds (tenant, sandbox, turn);
CREATE INDEX holds_by_sleeper ON holds (tenant, sleeper) WHERE sleeper IS NOT NULL;
CREATE INDEX holds_by_part ON holds (tenant, part);

-- Parts that may have lost their last user. A base waits an hour for a new one.
CREATE TABLE loose (
    number BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant TEXT COLLATE "C" NOT NULL,
    part   TEXT COLLATE "C" NOT NULL,
    due    TIMESTAMPTZ NOT NULL
);
CREATE INDEX loose_by_time ON loose (due);
CREATE FUNCTION loosen() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO loose (tenant, part, due)
    SELECT DISTINCT tenant, part, now() + CASE WHEN part LIKE 'base/%' THEN INTERVAL '1 hour' ELSE '0' END
    FROM changed WHERE TG_OP = 'DELETE' OR part LIKE 'base/%';
    RETURN NULL;
END $$;
CREATE TRIGGER loosened AFTER DELETE ON holds REFERENCING OLD TABLE AS changed EXECUTE FUNCTION loosen();
CREATE TRIGGER loosened AFTER DELETE ON needs REFERENCING OLD TABLE AS changed EXECUTE FUNCTION loosen();
CREATE TRIGGER loosened AFTER INSERT ON parts REFERENCING NEW TABLE AS changed EXECUTE FUNCTION loosen();

-- Paths in the remote store, under which all is to be deleted when it is due. An upload is listed
-- before it starts, and is taken off as it commits, unless a collector has doomed it by then.
CREATE TABLE garbage (
    path   TEXT COLLATE "C" NOT NULL PRIMARY KEY,
    due    TIMESTAMPTZ NOT NULL,
    doomed BOOLEAN     NOT NULL
);
CREATE INDEX garbage_by_time ON garbage (due);
