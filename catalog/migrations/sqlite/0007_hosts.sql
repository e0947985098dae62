-- A single host has no use for these. It has them so that both catalogs take the same statements.
ALTER TABLE sandboxes ADD COLUMN host TEXT NOT NULL DEFAULT '';
ALTER TABLE sandboxes ADD COLUMN tenure INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sandboxes ADD COLUMN standby_host TEXT;
ALTER TABLE turns ADD COLUMN remote INTEGER NOT NULL DEFAULT 0;
ALTER TABLE turns ADD COLUMN lost INTEGER NOT NULL DEFAULT 0;
