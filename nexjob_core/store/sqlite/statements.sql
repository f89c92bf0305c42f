-- name: has_schema
select count(*) from sqlite_master where type = 'table' and name = 'nexjob_meta'

-- name: earlier_processes
-- Those of format 1 whose heartbeats have not timed out.
select substr(key, instr(key, '/process/') + 9) from nexjob_records
where case when substr(key, instr(key, '/'), 9) = '/process/' then
    :now - written_at < json_extract(cast(value as text), '$.timeout')
end
order by key

-- name: stage
insert into nexjob_shared_values (name, value, version, written_at)
select :prefix || printf('%019d', 1 + coalesce((
    select substr(max(name), -19) from nexjob_shared_values where name > :prefix and name < :prefix || '~'
), 0)), :value, :version, strftime('%s')
from nexjob_meta where store_id = :store

-- name: with_tag
-- `instr` spares parsing the tags of nearly every job that lacks this one.
tags is not null and instr(tags, :tag_as_json) and exists (select 1 from json_each(tags) where value = :tag)

-- name: live_counts
-- SQLite groups by sorting, and many small sorts take about half as long as one of all the live jobs.
with recursive stretches (first, next) as (
    select null, (select min(id) from nexjob_live)
    union all
    select next, (select id from nexjob_live where id >= next order by id limit 1 offset 400)
    from stretches where next is not null
)
select json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'),
    sum(json_extract(value, '$[3]'))
from stretches cross join json_each((
    select json_group_array(json_array(queue, name, state, jobs)) from (
        select queue, name, state, count(*) jobs from nexjob_live not indexed
        where id >= first and id < coalesce(next, 1e19) and app = :app
        group by name, state, queue
    )
    where state in :states
))
group by 1, 2, 3
