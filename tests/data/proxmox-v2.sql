-- A state file of schema version 2. Every later release must open it, so never edit it.
PRAGMA application_id = 1802528120;
PRAGMA user_version = 2;
CREATE TABLE placements (
    serial INTEGER PRIMARY KEY AUTOINCREMENT,
    cluster TEXT NOT NULL,
    name TEXT NOT NULL,
    node TEXT NOT NULL,
    vmid INTEGER NOT NULL,
    storage TEXT NOT NULL,
    needs TEXT NOT NULL,
    created REAL NOT NULL,
    expires REAL NOT NULL,
    stage TEXT NOT NULL,
    UNIQUE (cluster, name),
    UNIQUE (cluster, vmid)
);
CREATE TABLE vmids (
    cluster TEXT NOT NULL,
    vmid INTEGER NOT NULL,
    freed REAL, -- Null while a guest has it.
    PRIMARY KEY (cluster, vmid)
);
INSERT INTO placements VALUES
    (1, 'default', 'db', 'a', 100, 'local-lvm',
     '{"cores":1,"memoryMiB":10,"sockets":1,"apart":["db"],"strategy":"least-loaded"}',
     0.0, 1800.0, 'built'),
    (2, 'default', 'web', 'a', 101, 'local-lvm',
     '{"cores":2,"memoryMiB":40,"sockets":1,"template":9000,"strategy":"least-loaded"}',
     900.0, 2700.0, 'held');
INSERT INTO vmids VALUES ('default', 100, NULL), ('default', 102, 900.0);
