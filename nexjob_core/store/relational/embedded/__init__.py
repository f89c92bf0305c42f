"""What a server would do, for a database that is a file and has none. It needs nothing of the driver.

`turns` queues the writers of all threads and processes, `readers` lends the other connections, and `forks`
keeps any from crossing a fork.
"""
