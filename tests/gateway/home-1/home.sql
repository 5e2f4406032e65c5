BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('1');
CREATE TABLE disagreements (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	task VARCHAR(80) NOT NULL, 
	time DOUBLE NOT NULL, 
	texts TEXT NOT NULL
);
INSERT INTO "disagreements" VALUES(1,'sums',1.79852599943055772779e+09,'{"input": "4 + 5", "answer": "It is 10", "large_answer": "It is 9"}');
CREATE TABLE events (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	task VARCHAR(80) NOT NULL, 
	time DOUBLE NOT NULL, 
	kind VARCHAR(40) NOT NULL, 
	reason TEXT NOT NULL, 
	"cascade" VARCHAR(64)
);
INSERT INTO "events" VALUES(1,'sums',1.79852599816018724442e+09,'promoted','The operator promoted this cascade.','3ca73caa795a34a3d6eebef3c47e8745');
CREATE TABLE inbox (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	task VARCHAR(80) NOT NULL, 
	time DOUBLE NOT NULL, 
	"row" TEXT NOT NULL
);
CREATE TABLE ledger (
	task VARCHAR(80) NOT NULL, 
	hour INTEGER NOT NULL, 
	figure VARCHAR(40) NOT NULL, 
	value DOUBLE NOT NULL, 
	PRIMARY KEY (task, hour, figure)
);
INSERT INTO "ledger" VALUES('sums',499590,'requests',12.0);
INSERT INTO "ledger" VALUES('sums',499590,'agreed',11.0);
INSERT INTO "ledger" VALUES('sums',499590,'answered',12.0);
INSERT INTO "ledger" VALUES('sums',499590,'audit_cost',1.22999999999999984345e-01);
INSERT INTO "ledger" VALUES('sums',499590,'audits',12.0);
INSERT INTO "ledger" VALUES('sums',499590,'large_calls',12.0);
INSERT INTO "ledger" VALUES('sums',499590,'large_cost',0.011);
INSERT INTO "ledger" VALUES('sums',499590,'large_seconds',5.22729120002622948959e-02);
INSERT INTO "ledger" VALUES('sums',499590,'large_timed',12.0);
INSERT INTO "ledger" VALUES('sums',499590,'seconds',5.68846464157104492187e-01);
INSERT INTO "ledger" VALUES('sums',499590,'spared',11.0);
INSERT INTO "ledger" VALUES('sums',499590,'spared_audits',11.0);
INSERT INTO "ledger" VALUES('sums',499590,'spared_cost',1.22999999999999984345e-01);
INSERT INTO "ledger" VALUES('sums',499590,'spared_fitted',1.4018050541516241525e-01);
INSERT INTO "ledger" VALUES('sums',499590,'spent',0.0244);
CREATE TABLE replicas (
	id VARCHAR(32) NOT NULL, 
	started DOUBLE NOT NULL, 
	seen DOUBLE NOT NULL, 
	batch BIGINT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "replicas" VALUES('3f741fe082a04f8cb5d9e89015cc0f94',1.79852599816107654572e+09,1.79852601202182531357e+09,27);
CREATE TABLE tasks (
	name VARCHAR(80) NOT NULL, 
	life TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "tasks" VALUES('sums','{"serving":{"cascade":"3ca73caa795a34a3d6eebef3c47e8745","floor":0.95,"metric":"exact","by_operator":true,"relative_cost":0.3207505518763797},"patterns":[{"frame":"f71e2d20d99e","start":{"words":0,"hash":"cf1cbb66a638"},"end":null,"pairs":[],"opening":{"words":0,"hash":"cf1cbb66a638"}}],"promoted":"3ca73caa795a34a3d6eebef3c47e8745","fallen":false,"doubted":false,"resting_until":0.0,"audits":12,"agreed":11.0,"cost":0.0244,"large_cost":0.13399999999999998,"wealth":[2.4409023084933392,2.3673471862154316,2.035790425887719,1.2361322697747847,0.35614158344398855],"earlier":[{"serving":null,"patterns":[],"promoted":null,"fallen":false,"doubted":false,"resting_until":0.0,"audits":0,"agreed":0.0,"cost":0.0,"large_cost":0.0,"wealth":[0.0,0.0,0.0,0.0,0.0]}],"paused":false,"since":0.0,"fresh_since":0.0,"latest":1798525999.872957,"rows":12,"fresh":12,"tried_rows":0,"attempts":0,"training":false,"versions":["large-2026"]}');
CREATE INDEX ix_inbox_task ON inbox (task);
CREATE INDEX ix_disagreements_task ON disagreements (task);
CREATE INDEX ix_events_task ON events (task);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('events',1);
INSERT INTO "sqlite_sequence" VALUES('inbox',12);
INSERT INTO "sqlite_sequence" VALUES('disagreements',1);
COMMIT;
