-- The statements that are prepared. Each `%s` is the next argument.

-- name: new_jobs
row(
    %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s
)::nexjob_store.new_jobs

-- name: moves
row(%s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s)::nexjob_store.moves, {new_jobs}

-- name: enqueue
select nexjob_store.enqueue({new_jobs}, %s, %s)::text

-- name: claim
select * from nexjob_store.claim(%s, %s, %s, %s, %s, %s)

-- name: move
select refused, first_turn, child_apps from nexjob_store.move({moves}, null, %s)

-- name: relay
select case when coalesce(ordinality, 1) = 1 then refused end, first_turn, child_apps, claim.*
from nexjob_store.move({moves}, row(%s, %s, %s, %s)::nexjob_store.heir, %s)
left join lateral unnest(claims) with ordinality claim on true

-- name: save
select nexjob_store.save(%s, %s, %s)

-- name: promote
select * from nexjob_store.promote(%s, %s, %s)

-- name: ready
select * from nexjob_store.ready(%s)

-- name: put
select nexjob_store.put(%s, %s)

-- name: info
select store_id, nexjob_store.epoch(nexjob_store.now(%s)), nexjob_store.epoch(pg_postmaster_start_time()) from nexjob_store.meta

-- name: notify
select pg_notify('nexjob', app) from jsonb_array_elements_text(%s) app
