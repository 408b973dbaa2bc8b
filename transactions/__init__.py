"""Every write to the cell, and the in-memory model of a commit.

Each write is one call to one function in `sql/`, which `db upgrade` installs. All of them lock jobs
before machines, each in id order, so they cannot deadlock. A job's lock also guards its rows in
`task` and `placement`. Whatever a reader may have copied is named in the change log by the
transaction that changes it.
"""
