"""The log of `log_protocol`, which spares a message's job the six or so writes that a row costs.

Such a job has a row of `nexjob_inputs` and no other. That row names its segment. While the job is live, it is
an entry of that row of `nexjob_segments`. Entries that start and succeed together then share a row of
`nexjob_successes`.

`stored` has those rows' forms. `appending`, `leasing` and `recording` are the path of a message. `spilling`
makes rows of entries, `successes` deletes finished jobs, and `reading` and `counting` show both kinds as
jobs.
"""
