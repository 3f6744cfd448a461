-- A made-up kitchen shop. Every statement may run again.
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS orders (
    id INTEGER PRIMARY KEY, email TEXT NOT NULL COLLATE NOCASE, item TEXT NOT NULL, cents INTEGER NOT NULL,
    placed TEXT NOT NULL, status TEXT NOT NULL, tracking TEXT
);
CREATE TABLE IF NOT EXISTS refunds (
    key TEXT PRIMARY KEY, order_id INTEGER NOT NULL REFERENCES orders, cents INTEGER NOT NULL, reason TEXT NOT NULL
);
INSERT OR IGNORE INTO orders VALUES
    (1001, 'ada@example.com', 'Steel kettle', 4900, date('now', '-21 days'), 'delivered', 'TR-58201'),
    (1002, 'ada@example.com', 'Four tea glasses', 1850, date('now', '-3 days'), 'shipped', 'TR-58944'),
    (1003, 'ben@example.com', 'Coffee grinder', 12900, date('now', '-12 days'), 'delivered', 'TR-58517'),
    (1004, 'ben@example.com', 'Paper filters', 499, date('now', '-1 day'), 'packing', NULL),
    (1005, 'chen@example.com', 'Cast-iron teapot', 7400, date('now', '-45 days'), 'delivered', 'TR-57730'),
    (1006, 'dara@example.com', 'Milk frother', 3295, date('now', '-16 days'), 'lost in transit', 'TR-58366');
COMMIT;
