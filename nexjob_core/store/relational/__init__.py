"""The store on a relational database, which SQLite, MySQL and SQL Server share.

Every write takes the store's one write lock, reads what it needs, applies the rules in Python and writes the
result. So writers cannot deadlock, and no rule is written in SQL.

`store` says which calls take the lock. `transaction` is what the rules ask of a database, and `statements`
has their SQL. Messages go to a log, which `log` keeps. A dialect is a subclass of `RelationalStore` with a
subclass of `Transaction`. `server` has the part of both that all database servers share, and
`embedded` what a database with no server needs instead.
"""
